"""A sample of lora_sweep.py, and that the sweep knows all of peft's options."""

import dataclasses
import typing

import peft
import pytest
from adapters.lora_sweep import MODELS, cases, judge, options

pytestmark = pytest.mark.filterwarnings("ignore")
PEFTS, TRAINED, REFUSED = "the weights of peft's merge", "the trained model", "refused"
SAMPLE = {
    "mixtral target_modules=all-linear": PEFTS,
    "qwen3_moe alpha_pattern": PEFTS,
    "gpt_oss target_parameters=experts": PEFTS,
    "granitemoe target_parameters=experts": PEFTS,
    "llama init_lora_weights=mica": PEFTS,
    "gpt2 init_lora_weights=pissa": PEFTS,
    "mixtral trainable_token_indices=list": PEFTS,
    "llama kasa_config": PEFTS,
    "llama peft_type=IA3": PEFTS,
    "tied resized ensure_weight_tying=saved": PEFTS,
    "tied resized trainable_token_indices=list": PEFTS,
    "llama layer_replication": TRAINED,
    "tied target_modules=head init_lora_weights=olora": TRAINED,
    "llama init_lora_weights=pissa_niter_4": REFUSED,
    "llama lora_ga_config": REFUSED,
}


@pytest.mark.parametrize("name", SAMPLE)
def test_against_peft(tmp_path, name):
    assert judge(cases()[name], tmp_path, also_quantizes=name.startswith(("mixtral", "gpt"))).startswith(SAMPLE[name])


def test_the_sweep_knows_every_option_of_peft():
    tried = options(*MODELS["llama"][2:]).values()
    # peft fills these in. test_adapters.py covers the base, its revision and its class.
    recorded = {"peft_type", "peft_version", "inference_mode", "auto_mapping", "base_model_name_or_path", "revision"}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - recorded == set().union(*tried)
    starts = typing.get_args(typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1])
    assert {each.replace("[number of iters]", "4") for each in starts} <= {
        keys.get("init_lora_weights") for keys in tried
    }
