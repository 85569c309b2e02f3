"""What only a model of some width does: integer products, an 8-bit writer, and storage in few bits."""

import pickle

import pytest
import torch
from support import TOKENS, load_in_transformers, mean_kl, randn, relative_error, save, tiny_model, words

import ptq_cli
from ptq_cli.kernel.products import ByteProducts, IntegerProducts, product_bodies
from ptq_cli.models.products import FloatLinears, Int8Weight, IntegerLinears, narrow_to_int8
from ptq_cli.models.rounded_storage import store_hessian, store_hidden_state
from ptq_cli.models.spill import Scratch

PRODUCTS = IntegerProducts(product_bodies()[0])
BYTES = ByteProducts("avx512_vnni" if "avx512_vnni" in product_bodies() else "portable")
WIDE = {"hidden_size": 256, "intermediate_size": 320, "head_dim": 64}


@pytest.fixture
def multiplying(monkeypatch):
    """Sets the products that calibration takes, whichever this processor would choose."""

    def choose(products, coarse):
        monkeypatch.setattr("ptq_cli.kernel.products.integer_products", lambda: products)
        monkeypatch.setattr("ptq_cli.kernel.products.byte_products", lambda: coarse)

    return choose


@pytest.mark.parametrize(("family", "settings"), [("llama", WIDE), ("gpt2", {"n_embd": 256})])
@pytest.mark.parametrize(("products", "least", "most"), [(PRODUCTS, 1e-5, 3e-4), (BYTES, 3e-4, 3e-3)])
def test_a_model_gives_its_outputs_and_gradients_in_integers(family, settings, products, least, most):
    model = tiny_model(family, **settings).eval().requires_grad_(False)
    embedded = randn(2, 40, 256).requires_grad_()

    def run():
        logits = model(inputs_embeds=embedded, use_cache=False).logits
        return logits.detach(), *torch.autograd.grad(logits, embedded, randn(*logits.shape))

    with IntegerLinears(products):
        found = run()
    errors = list(map(relative_error, found, run()))
    assert least < min(errors) and max(errors) < most


@pytest.mark.parametrize("case", ["terms cancel", "an offset dwarfs the rest"])
def test_a_product_that_bytes_would_drown_takes_16_bits(case):
    weight, inputs = randn(256, 256), randn(40, 256, seed=1) + 20
    weight = weight - weight.mean(dim=1, keepdim=True) if case == "terms cancel" else weight + 1

    def error(outputs):
        return relative_error(outputs - outputs.mean(dim=0), (inputs - inputs.mean(dim=0)) @ weight.T)

    with IntegerLinears(BYTES):
        found = torch.nn.functional.linear(inputs, weight)
    assert error(found) < 0.01 and error(BYTES.linear(inputs, BYTES.pack(weight))) > 0.05


def test_measuring_keeps_all_digits_of_float32():
    layer, inputs = torch.nn.Linear(300, 260).requires_grad_(False), randn(90, 2, 300).transpose(0, 1)
    with FloatLinears():
        found, of_none = layer(inputs), layer(inputs[:0])
    assert relative_error(found, layer.double()(inputs.double())) < 1e-6 and of_none.shape == (0, 90, 260)


def test_a_weight_that_changes_is_rounded_again():
    layer, inputs = torch.nn.Linear(200, 200).requires_grad_(False), randn(3, 200)
    with IntegerLinears(PRODUCTS):
        for change in (
            lambda: None,
            lambda: layer.weight.mul_(2),
            lambda: setattr(layer.weight, "data", randn(200, 200)),
        ):
            change()
            assert relative_error(layer(inputs), inputs @ layer.weight.T + layer.bias) < 1e-3


@pytest.mark.parametrize(
    ("products", "dtype", "size", "most"), [(PRODUCTS, torch.float32, 1, 0.03), (BYTES, torch.bfloat16, 1.02, 0.04)]
)
def test_an_8_bit_copy_predicts_as_the_model_does_and_its_weights_can_still_be_read(products, dtype, size, most):
    model = tiny_model(**WIDE).to(dtype).eval().requires_grad_(False)
    layer, expected = model.model.layers[0].mlp.up_proj, model(TOKENS).logits
    weight = layer.weight.data
    narrow_to_int8(model, products)
    assert isinstance(layer.weight, Int8Weight) and layer.weight.packed.codes.nbytes <= size * weight.numel()
    assert 1e-4 < relative_error(model(TOKENS).logits, expected) < most
    assert layer.weight.shape == weight.shape and relative_error(layer.weight.T * 1, weight.T) < 0.01


def test_integers_lose_nothing_and_spilling_changes_no_byte(tiny, tmp_path, multiplying, cache):
    source = tiny(**WIDE)
    (text := tmp_path / "text.txt").write_text(words(3000))
    original = load_in_transformers(source)
    tokens = torch.randint(4, 90, (16, 48), generator=torch.Generator().manual_seed(1))

    def run(products, seed, memory=None):
        multiplying(*products)
        keys = {"data": str(text), "samples": 16, "seq_len": 48, "seed": seed}
        recipe, out = ptq_cli.Recipe(scheme="w3a16", calibration=keys), tmp_path / "out"
        ptq_cli.quantize(source, out, recipe, activation_memory=memory, device="cpu", force=True)
        return (out / "model.safetensors").read_bytes(), mean_kl(original, ptq_cli.load(out), tokens)

    # One run's KL varies by a tenth with its last bits.
    kinds = (None, None), (PRODUCTS, None), (PRODUCTS, BYTES)
    runs = [[run(products, seed) for seed in range(4)] for products in kinds]
    assert len({each[0][0] for each in runs}) == 3 and run(kinds[2], 0, memory=0) == runs[2][0]
    in_floats, *others = (sum(kl for _, kl in each) for each in runs)
    assert max(others) < 1.1 * in_floats


@pytest.mark.parametrize("family", ["mixtral", "gemma2"])
def test_a_bf16_model_writes_text_and_is_calibrated_in_bytes(tiny, tmp_path, multiplying, cache, monkeypatch, family):
    source = tiny(family, **WIDE, dtype=torch.bfloat16)
    (text := tmp_path / "text.txt").write_text(words(3000))
    multiplying(PRODUCTS, BYTES)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr("torch.cpu._is_amx_tile_supported", lambda: False)
    recipe = ptq_cli.Recipe(scheme="w3a16", calibration={"data": str(text), "samples": 16, "seq_len": 48})
    manifest = ptq_cli.quantize(source, tmp_path / "out", recipe, device="cpu")
    assert manifest["calibration"]["self_written"]["tokens"] == 8 * 48
    assert {each["rounding"]["end_loss"] for each in manifest["tensors"].values() if each["quantized"]} == {"kl"}


def test_hidden_states_and_hessians_wait_in_few_bits_and_can_be_saved():
    states, hessian = randn(2, 5, 256) * torch.logspace(-20, 20, 5)[:, None], (rows := randn(300, 256)).T @ rows
    scratch = Scratch()
    stored = store_hidden_state(scratch, states), store_hessian(scratch, hessian)
    assert scratch.file.tell() < 0.29 * states.nbytes + 0.51 * hessian.nbytes
    found, corner = (each.load() for each in pickle.loads(pickle.dumps(stored)))
    assert ((found - states).abs().amax(dim=2) <= states.abs().amax(dim=2) / 250).all()
    assert relative_error(corner, hessian) < 1e-3 and torch.equal(corner, corner.T)


@pytest.mark.parametrize(
    ("widest", "length", "keys", "samples"),
    [
        (128, 32, {}, 128),
        (1024, 32, {}, 384),
        (1024, 16, {}, 768),
        (1024, 32, {"effort": "best", "method": "realign"}, 1024),
        (8192, 32, {"effort": "fast"}, 1024),
        (1024, 32, {"calibration": {"samples": 7}}, 7),
    ],
)
def test_the_default_tokens_follow_the_widest_input(tiny, tmp_path, widest, length, keys, samples):
    data = save(tmp_path / "tokens.safetensors", {"input_ids": torch.ones(1100, length, dtype=torch.long)})
    recipe = ptq_cli.Recipe(**keys | {"calibration": keys.get("calibration", {}) | {"data": str(data)}})
    plan = ptq_cli.quantize(tiny(intermediate_size=widest), tmp_path / "out", recipe, dry_run=True, device="cpu")
    assert (plan["calibration"]["samples"], plan["calibration"]["tokens_used"]) == (samples, samples * length)
