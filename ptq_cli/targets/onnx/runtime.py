"""An exported folder in ONNX Runtime."""

from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from ptq_cli.base.errors import CheckError, InputError, listing, message_of
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Batch
from ptq_cli.evaluation.runtime import Runtime, versioned

_QUIET = 4


class OnnxRuntime(Runtime):
    title = versioned("ONNX Runtime", "onnxruntime")

    @cached_property
    def sessions(self) -> dict[str, Any]:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _QUIET, self.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the original runs in between
        files, providers = sorted(self.path.glob("onnx/*.onnx")), ["CPUExecutionProvider"]
        try:
            return {each.stem: onnxruntime.InferenceSession(each, options, providers) for each in files}
        except Exception as error:  # its errors have no common base
            raise CheckError(f"ONNX Runtime cannot load {self.path}: {message_of(error)}.") from error

    def load(self) -> None:
        _ = self.sessions

    def run(self, batch: Batch) -> Any:
        """One sample at a time, since a dynamic scale spans its batch."""
        rows = [self._outputs({key: x[row : row + 1] for key, x in batch.inputs.items()}) for row in range(batch.size)]
        return ModelOutput({name: torch.cat([row[name] for row in rows]) for name in rows[0]})

    def _outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if "decoder_model" not in self.sessions:
            return self._of_graph("model", inputs)
        states = self._of_graph("encoder_model", inputs)["last_hidden_state"]
        mask = {"encoder_attention_mask": torch.ones(states.shape[:2], dtype=torch.long)}
        given = {"input_ids": inputs["decoder_input_ids"], "encoder_hidden_states": states}
        return self._of_graph("decoder_model", given | mask)

    def _of_graph(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if (session := self.sessions.get(name)) is None:
            raise InputError(f"{self.path} has no onnx/{name}.onnx.")
        wanted = [each.name for each in session.get_inputs()]
        if (ids := inputs.get("input_ids")) is not None:
            usual = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
            inputs = usual | {"position_ids": torch.arange(ids.shape[1])[None]} | inputs
        elif len(wanted) == len(inputs) == 1:
            inputs = dict(zip(wanted, inputs.values(), strict=True))
        feeds = {key: (x.float() if x.is_floating_point() else x).numpy() for key, x in inputs.items() if key in wanted}
        try:
            found = session.run(None, feeds)
        except Exception as error:
            raise InputError(
                f"{name}.onnx takes {listing(wanted, 6)}, and fails on this data: {message_of(error)}."
            ) from None
        return {each.name: torch.from_numpy(x) for each, x in zip(session.get_outputs(), found, strict=True)}

    def original(self, reader: Reader, scratch: Path) -> Path:
        from ptq_cli.targets.onnx.export import write_float_graphs

        write_float_graphs(reader.whole_model(), reader.folder, scratch)
        return scratch
