"""An exported folder in mlx-lm."""

from functools import cached_property
from typing import Any

import mlx.core
import mlx_lm.utils
import numpy as np
import torch
from transformers.utils.generic import ModelOutput

from ptq_cli.base.errors import CheckError, message_of
from ptq_cli.data.samples import Batch
from ptq_cli.evaluation.runtime import Runtime, versioned


class MlxLm(Runtime):
    title = versioned("mlx-lm", "mlx-lm")

    @cached_property
    def model(self) -> Any:
        try:
            return mlx_lm.utils.load_model(self.path)[0]
        except Exception as error:  # a model's own code can raise anything
            raise CheckError(f"mlx-lm cannot load {self.path}: {message_of(error)}.") from error

    def load(self) -> None:
        _ = self.model

    def run(self, batch: Batch) -> Any:
        logits = self.model(mlx.core.array(batch.inputs["input_ids"].numpy()))
        return ModelOutput({"logits": torch.from_numpy(np.array(logits.astype(mlx.core.float32)))})
