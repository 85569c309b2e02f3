"""Drawing the user's samples: as many as the recipe says, or as give the tokens that the model's width asks for."""

import math
from dataclasses import replace

from ptq_cli.calibration.generate import SELF
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Dataset, Request
from ptq_cli.plan.plan import Plan
from ptq_cli.plan.sampling import default_tokens
from ptq_cli.recipe.efforts import DEFAULT_COUNTS
from ptq_cli.recipe.model import CalibrationKeys, GateKeys

FEWEST_HELD_BACK, _MOST_HELD_BACK = 4, 32
# Few tokens say more in many short samples than in a few long ones.
_SHORT_SAMPLE, _FEW_TOKENS = 512, 1 << 16


def draw_samples(plan: Plan, reader: Reader) -> tuple[Request, Dataset | None]:
    """The request with its counts settled, and its samples, unless the model is to write them all."""
    keys, gates = plan.recipe.calibration or CalibrationKeys(), plan.recipe.gates or GateKeys()
    draws = 1 + (plan.recipe.distillation.fresh if plan.recipe.distillation else 0)
    count, seq_len, tokens = keys.samples, keys.seq_len, None
    if count is None:
        tokens = default_tokens(plan, reader.text_config)
        if seq_len is None and tokens < _FEW_TOKENS and reader.main_input == "input_ids":
            seq_len = min(reader.seq_len(None), _SHORT_SAMPLE)
        count = math.ceil(tokens / reader.seq_len(seq_len))
    spare = 0 if gates.data else min(_MOST_HELD_BACK, max(keys.samples or _MOST_HELD_BACK, FEWEST_HELD_BACK))
    request = Request(keys.data or "", count * draws, seq_len, keys.seed, keys.column, spare, gates.needs_data)
    if keys.data == SELF:
        return request, None
    others = DEFAULT_COUNTS[plan.recipe.effort or "normal"].other_samples * draws
    given = load_dataset(request := replace(request, tokens=tokens and tokens * draws, others=others), reader)
    return replace(request, samples=request.count_for(each.tokens for each in given.samples), tokens=None), given
