"""The rules of `accelerate`, one in each file. `programs/rule.py` says what a rule is."""

from typing import Any

from jaxops._src.programs.rule import Rule
from jaxops._src.programs.rules import (
    advice,
    associative_scan,
    attention,
    bag,
    cudnn_lstm,
    extremum,
    gather,
    gather_dot,
    gathered_matrices,
    gathered_product,
    loop_kernel,
    one_hot,
    outer_sum,
    scan,
    scatter_add,
    softmax_shift,
    sparse_product,
    wide_scan,
)

# The first that takes a site has it. If none does, their refusals give the reason.
RULES: list[Rule[Any]] = [
    attention.RULE,
    outer_sum.RULE,
    scatter_add.RULE,
    extremum.RULE,
    softmax_shift.RULE,
    bag.RULE,
    one_hot.RULE,
    gathered_product.RULE,
    gather_dot.RULE,
    gathered_matrices.RULE,
    gather.RULE,
    sparse_product.RULE,
    wide_scan.RULE,
    scan.RULE,
    loop_kernel.RULE,
    associative_scan.RULE,
    cudnn_lstm.RULE,
    advice.RULE,
]
