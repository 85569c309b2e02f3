"""The help of `ptq quantize`, with its flags under headings, and the common ones first."""

from typing import Any

from typer.core import TyperCommand

_GROUPS = {
    "Common": "output scheme data target effort card dry_run force json help",
    "Size": "bits bits_per_weight fit max_kl sensitivity",
    "What is stored": "method config granularity group_size asymmetric ignore quantize_vision quantize_head keep_dtype",
    "Calibration": "samples seq_len column self_written seed",
    "Checks": "gate_data max_score_drop max_perplexity_increase min_cosine min_neighbour_agreement min_sqnr max_size "
    "min_coverage no_fallbacks tensor_parallel junit markdown",
    "Files": "export name base_model include max_shard_size gguf_template",
    "Machine": "device threads workers max_memory activation_memory",
    "Your own code": "model_factory trust_remote_code plugin debug",
}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {each.name: row for each in self.get_params(ctx) if (row := each.get_help_record(ctx))}
        groups = {title: [rows.pop(name) for name in names.split()] for title, names in _GROUPS.items()}
        for title, own in {"Arguments": list(rows.values()), **groups}.items():
            with formatter.section(title):
                formatter.write_dl(own)
