"""The target that takes every scheme and layer."""

from ptq_cli.targets.target import Target


class OwnLayout(Target):
    splits_flat_stacks = True


TARGET = OwnLayout()
