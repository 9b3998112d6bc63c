"""Grouped problems, with a plain model of which group each row meets."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

import narrowgemm as ng
from block_gemm_cases import Case
from narrowgemm._checker import Reference, decode_blocks
from operands import bits, ceil_div, round_up
from sweep import Exactly, Problem

ZEROS, UNTOUCHED = -1, -2


@dataclass(frozen=True)
class Groups:
    """An index under the keyword `kind`, for `count` groups and `rows` rows in all."""

    kind: str
    values: list
    count: int
    rows: int
    alignment: int = 1
    zero_gaps: bool = False

    def of_rows(self):
        """Each row's group, or what becomes of its output."""
        if self.kind == "indices":
            return [value if 0 <= value < self.count else ZEROS for value in self.values]
        if self.kind == "counts":
            room = range(self.rows // self.count)
            return [g if row < n else UNTOUCHED for g, n in enumerate(self.values) for row in room]
        rows = []
        for group, end in enumerate(self.values):
            rows += [group] * max(min(end, self.rows) - len(rows), 0)
            rows += [ZEROS if self.zero_gaps else UNTOUCHED] * (-len(rows) % self.alignment)
        return (rows + [UNTOUCHED] * self.rows)[: self.rows]


def of_sizes(kind, sizes, alignment=1, spare=3):
    """A valid index for groups of these sizes, with `spare` rows of no group at the end."""
    if kind == "counts":
        return Groups(kind, list(sizes), len(sizes), len(sizes) * (max(sizes) + spare))
    indices, ends = [], []
    for group, size in enumerate(sizes):
        indices += [-1] * (-len(indices) % alignment) + [group] * size
        ends.append(len(indices))
    indices += [-1] * spare
    if kind == "indices":
        return Groups(kind, indices, len(sizes), len(indices))
    return Groups(kind, ends, len(sizes), len(indices), alignment)


@dataclass
class GroupedProblem(Problem):
    """Its tokens and its output are matrices of all rows, which a masked call sees as stacks."""

    groups: Groups = None
    index: torch.Tensor = None

    def function(self, x, x_scale, w, w_scale, *, out, kernel=None):
        x, x_scale, out = (self.stacked(matrix) for matrix in (x, x_scale, out))
        grouping = {self.groups.kind: self.index}
        if self.groups.alignment == 1:
            ng.fp8_grouped_gemm(x, x_scale, w, w_scale, **grouping, out=out, kernel=kernel)
            return
        gaps = self.groups.alignment, self.groups.zero_gaps
        operands = x, x_scale, w, w_scale, self.index, None, None
        torch.ops.narrowgemm.fp8_grouped_gemm(*operands, out, *gaps, 0, kernel, False)

    def stacked(self, matrix):
        return matrix.unflatten(0, (len(self.w), -1)) if self.groups.kind == "counts" else matrix

    def keywords(self, out):
        return {"out": out}

    @property
    def shape(self):
        return len(self.x), self.w.shape[1]

    def group_of_rows(self):
        return torch.tensor(self.groups.of_rows(), device=self.x.device)

    def decoded(self):
        block = (1 if self.w_scale.shape[1] == self.w.shape[1] else 128, 128)
        return decode_blocks(self.x, self.x_scale), decode_blocks(self.w, self.w_scale, block)

    @functools.cached_property
    def reference(self):
        """One dense product, in which each row is zero along the K of all groups but its own."""
        (x, w), groups = self.decoded(), self.group_of_rows()
        wide = torch.cat([x.where((groups == g)[:, None], 0) for g in range(len(w))], dim=1)
        wide[groups == UNTOUCHED] = torch.nan
        return Reference(wide, w.nan_to_num().transpose(0, 1).flatten(1))

    def exactly(self):
        """For integer values. Rows of no group are zeros, or still hold the output's poison."""
        (x, w), groups = self.decoded(), self.group_of_rows()
        expected = x.new_zeros(self.shape)
        for group in set(self.groups.of_rows()) - {ZEROS, UNTOUCHED}:
            expected[groups == group] = x[groups == group] @ w[group].T
        expected = expected.to(self.out_dtype)
        bits(expected)[groups == UNTOUCHED] = -1
        return Exactly(expected)


def build(groups, device, n=136, k=272, index_dtype=torch.int32, poison=True, **options):
    """With `poison`, all that the call must not use is NaN. `options` are those of `Case`."""
    pitch = round_up(n, 128)
    case = Case(groups.rows, groups.count * pitch, k, **{"values": "integers", **options})
    dense = case.build(device)
    scale_rows = n if case.per_row else ceil_div(n, 128)
    fields = {field.name: getattr(dense, field.name) for field in dataclasses.fields(dense)}
    fields["w"] = dense.w.unflatten(0, (groups.count, -1))[:, :n]
    fields["w_scale"] = dense.w_scale.unflatten(0, (groups.count, -1))[:, :scale_rows]
    index = torch.tensor(groups.values, dtype=index_dtype, device=device)
    problem = GroupedProblem(**fields, groups=groups, index=index)
    if poison:
        padding = problem.group_of_rows() < 0
        empty = sorted(set(range(groups.count)) - set(groups.of_rows()))
        bits(problem.x)[padding] = bits(problem.x_scale)[padding] = -1
        bits(problem.w)[empty] = bits(problem.w_scale)[empty] = -1
    return problem
