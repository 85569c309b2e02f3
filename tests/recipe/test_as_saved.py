"""Recipes as people save them, and the limits on them."""

import pytest

from ptq_cli import InputError, Recipe

CLEAN = """\
method: gptq
scheme: w4a16
group_size: 64
target: vllm
scales: {strategy: mse, norm: 2.5, minimum: 0.0001, signed: false}
rounding: {damping: auto}
calibration: {data: self, seq_len: 100}
ignore: ["*.Down_proj"]
gates: {max_size: 2000000, min_coverage: 0.5}
"""
SAVED = {
    "a byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": ("\n# mine\n---\n" + CLEAN.replace("\n", "  \n\n")).encode(),
    "upper case": CLEAN.upper().replace("DOWN_PROJ", "Down_proj").encode(),
    "hyphens": CLEAN.replace("_", "-").replace("Down-proj", "Down_proj").encode(),
    "quoted numbers": CLEAN.replace("64", '"64"').replace("2.5", "'2.5'").replace("false", '"false"').encode(),
    "exponents": CLEAN.replace("0.0001", "1e-4").replace(": 100", ": 1e2").replace("2000000", "2MB").encode(),
    "a leading zero": CLEAN.replace("64", "064").encode(),
    "one pattern, and a percentage": CLEAN.replace('["*.Down_proj"]', '"*.Down_proj"').replace("0.5}", "50%}").encode(),
    "pasted from a page": CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_it_gives_the_clean_files_plan(tmp_path, planned, tiny, form):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "saved.yaml").write_bytes(SAVED[form])
    clean, saved = (Recipe.load(tmp_path / name) for name in ("clean.yaml", "saved.yaml"))
    assert saved.ignore == ["*.Down_proj"]
    assert planned(tiny(), **saved.given() | {"ignore": []}) == planned(tiny(), **clean.given() | {"ignore": []})


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_size: 64\nGroup-Size: 32", "line 2 .* 'Group-Size' appears twice"),
        ("rules:\n- match: a\n  scheme: w4a16\n  scheme: w8a16", "line 4 .* appears twice"),
        ("scheme: w4a16\nrounding:\n  damping: 0,1", "line 3: rounding.damping cannot be '0,1'"),
        ("\n\ngroup_size: 1:04", "line 3: group_size cannot be '1:04'"),
        ("rules:\n- match: a\n- match: b\n  scheme: w4a61", "line 4: There is no scheme 'w4a61'"),
        ("scheme: w4a16; group_size: 64", "line 1 .* Put each key on its own line"),
        ("My recipe\nscheme: w4a16", "line 2 is not valid YAML"),
        ("scales:\n\tnorm: 2", "line 2 .* not tabs"),
        ("scheme: w4a16\n---\nscheme: w8a16", "line 2 is not valid YAML"),
        ("scheme: w4a16\n# caf\xe9", "line 2, is not UTF-8"),
        ("gates:\n  max_kl:\n", "line 2: .*a gate needs a limit"),
        (" \n", "is empty"),
        ("#" * 1_000_001, "larger than 1.0 MB"),
        ("ignore: " + "[" * 5000, "nested more than 32 deep"),
        (LAUGHS, "expands to over 200,000 values"),
        ("ignore: &a [*a]", "refers to something that holds it"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_or_past_a_limit_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "r.yaml").write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=rf"r\.yaml.*{message}"):
        Recipe.load(tmp_path / "r.yaml")


def test_search_candidates_have_a_limit(planned, tiny):
    with pytest.raises(InputError, match="less than or equal to 4096"):
        planned(tiny(), scales={"candidates": 10**9})
