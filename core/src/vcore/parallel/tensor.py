"""Tensor parallelism (arXiv 1909.08053): each rank has some of a layer's heads or hidden units, and all the tokens.

A module's `tensor_plan()` gives a style to each of its layers that is to be split, by name. The others stay whole.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.parallel.cuts import Cut, with_cut
from vcore.parallel.groups import Group, shares

__all__ = [
    "Colwise",
    "Features",
    "Heads",
    "Rowwise",
    "SpanningNorm",
    "Style",
    "TensorParallel",
    "TensorPlan",
    "decoder_plan",
    "feed_forward",
]

# Cuts keep to the blocks of low-bit formats while that leaves no rank a twelfth more than the mean.
_ALIGNMENTS, _LEAST_BLOCKS = (256, 64, 16), 12


@dataclass(frozen=True)
class Features:
    """`size` neighbouring rows or columns, which are cut only between `heads` if they have any."""

    size: int
    heads: int | None = None

    def span(self, rank: int, ranks: int) -> range:
        even = (self.size // step for step in _ALIGNMENTS if self.size % step == 0)
        units = self.heads or next((n for n in even if n % ranks == 0 or n >= _LEAST_BLOCKS * ranks), self.size)
        edges = [*itertools.accumulate(shares(units, ranks), initial=0)]
        return range(edges[rank] * self.size // units, edges[rank + 1] * self.size // units)


class Style:
    """How one layer is split. `features` lie end to end in it, as those of a fused projection do."""

    def __init__(self, *features: Features) -> None:
        self.features = features

    @property
    def most_ranks(self) -> int:
        return min(x.heads or x.size for x in self.features)

    def spans(self, rank: int, ranks: int) -> tuple[range, ...]:
        starts = itertools.accumulate((x.size for x in self.features), initial=0)
        spans = ((x.span(rank, ranks), start) for x, start in zip(self.features, starts, strict=False))
        return tuple(range(span.start + start, span.stop + start) for span, start in spans)

    def narrow(self, layer: Any, rank: int, ranks: int) -> Mapping[str, int]:
        """Set the layer's sizes to a rank's. Returns the dimension along which each of its parameters is cut."""
        return {}

    def connect(self, root: nn.Module, name: str, group: Group) -> None:
        """Add the layer's collectives, once it has loaded and any quantiser has replaced it."""


TensorPlan = Mapping[str, Style]


def _after(layer: nn.Module, hook: Any) -> None:
    # Collectives stay outside compiled graphs, as attention's do. A streamed block outlives its DiT, hooks and all.
    if "_collective" not in vars(layer):
        vars(layer)["_collective"] = layer.register_forward_hook(torch.compiler.disable(hook))


class Colwise(Style):
    """A linear layer or an embedding makes some of its outputs. With `gather`, all ranks then get all of them."""

    def __init__(self, *features: Features, gather: bool = False) -> None:
        super().__init__(*features)
        self.gather = gather
        if gather and len(features) > 1:
            raise ValueError("outputs that are gathered need only one `Features`")

    @classmethod
    def gathered(cls, layer: Any) -> "Colwise":
        """Right for any layer that its module calls, at the price of sending its whole result."""
        return cls(
            Features(layer.embedding_dim if isinstance(layer, nn.Embedding) else layer.out_features), gather=True
        )

    def narrow(self, layer: Any, rank: int, ranks: int) -> Mapping[str, int]:
        is_table = isinstance(layer, nn.Embedding)
        setattr(layer, "embedding_dim" if is_table else "out_features", sum(map(len, self.spans(rank, ranks))))
        return {"weight": int(is_table), "bias": 0}

    def connect(self, root: nn.Module, name: str, group: Group) -> None:
        if self.gather:
            sizes = [len(self.features[0].span(rank, group.size)) for rank in range(group.size)]

            def gather(layer: nn.Module, inputs: Any, out: Tensor) -> Tensor:
                # `contiguous` would leave odd strides on sides of 1, which sums inherit and fused kernels misread.
                return group.join(out, sizes, -1).clone(memory_format=torch.contiguous_format)

            _after(root.get_submodule(name), gather)


class Rowwise(Style):
    """A linear layer reads the outputs of `Colwise` ones with the same features, and the ranks add up their results.

    `by_parent` is for a layer whose module multiplies by its weight itself, and returns the product.
    """

    def __init__(self, *features: Features, by_parent: bool = False) -> None:
        super().__init__(*features)
        self.by_parent = by_parent

    def narrow(self, layer: Any, rank: int, ranks: int) -> Mapping[str, int]:
        layer.in_features = sum(map(len, self.spans(rank, ranks)))
        return {"weight": 1}

    def connect(self, root: nn.Module, name: str, group: Group) -> None:
        place, _, child = name.rpartition(".") if self.by_parent else (name, "", "")

        def add_up(module: nn.Module, inputs: Any, out: Tensor) -> Tensor:
            # Every rank holds the true bias, for LoRAs and optimisers to change, and one of them counts it.
            bias: Any = module.get_submodule(child).bias
            return group.sum(out if bias is None or group.first else out - bias.to(out.dtype))

        _after(root.get_submodule(place), add_up)


class Heads(Style):
    """A module's attributes that count the heads of `features`, or a multiple of them.

    If it has a `first_head`, that becomes the whole model's number for the first of its own.
    """

    def __init__(self, features: Features, *attributes: str) -> None:
        super().__init__(features)
        self.attributes = attributes or ("heads",)

    def narrow(self, layer: Any, rank: int, ranks: int) -> Mapping[str, int]:
        span, size = self.features[0].span(rank, ranks), self.features[0].size
        if hasattr(layer, "first_head"):
            layer.first_head = getattr(layer, self.attributes[0]) * span.start // size
        for name in self.attributes:
            setattr(layer, name, getattr(layer, name) * len(span) // size)
        return {}


class SpanningNorm(Heads):
    """An RMS norm across all heads, such as `HeadNorm`, from [..., width] to [..., heads, head_dim].

    It runs on a rank's own heads as it is, kernel and rotation included, and each token is then rescaled.
    """

    def narrow(self, layer: Any, rank: int, ranks: int) -> Mapping[str, int]:
        return {**super().narrow(layer, rank, ranks), "weight": 0}

    def connect(self, root: nn.Module, name: str, group: Group) -> None:
        def rescale(norm: Any, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
            squares = torch.linalg.vector_norm(x := inputs[0], dim=-1, dtype=torch.float32).square()
            own, whole = squares / x.shape[-1], group.sum(squares.clone()) / self.features[0].size
            factor = ((own + norm.eps) / (whole + norm.eps)).sqrt()[..., None, None]
            return (out * factor).to(out.dtype) if out.requires_grad else out.mul_(factor)

        _after(root.get_submodule(name), rescale)


def feed_forward(module: nn.Module, *names: str) -> dict[str, Style]:
    """For the layers that widen, and last the one that narrows again."""
    hidden = Features(module.get_parameter(f"{names[-1]}.weight").shape[1])
    return {**dict.fromkeys(names[:-1], Colwise(hidden)), names[-1]: Rowwise(hidden)}


def decoder_plan(model: Any, prefix: str = "") -> dict[str, Style]:
    """For transformers' usual language model under `prefix`, whose heads are cut between groups that share a key."""
    inner = model.get_submodule(prefix.removesuffix("."))
    plan: dict[str, Style] = {f"{prefix}embed_tokens": Colwise.gathered(inner.embed_tokens)}
    for number, layer in enumerate(inner.layers):
        attention, own = layer.self_attn, feed_forward(layer, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
        groups = attention.q_proj.out_features // attention.head_dim // attention.num_key_value_groups
        for name in ("q_proj", "k_proj", "v_proj"):
            if projection := getattr(attention, name, None):
                own[f"self_attn.{name}"] = Colwise(Features(projection.out_features, groups))
        own["self_attn.o_proj"] = Rowwise(Features(attention.o_proj.in_features, groups))
        plan |= {f"{prefix}layers.{number}.{name}": style for name, style in own.items()}
    return plan


class TensorParallel:
    """One rank's part in the plans of a module and its submodules, and in `plan` for layers that have none.

    Layers with fewer heads than the `group` has ranks stay whole.
    """

    def __init__(self, module: nn.Module, group: Group, plan: TensorPlan | None = None) -> None:
        self.group, self.plan = group, dict(plan or {})
        for prefix, owner in module.named_modules():
            own: TensorPlan = getattr(owner, "tensor_plan", dict)()
            self.plan |= {f"{prefix}.{name}".strip("."): style for name, style in own.items()}

    @property
    def most_ranks(self) -> int:
        return min((style.most_ranks for style in self.plan.values()), default=1)

    def check(self) -> None:
        """Refuse a DiT of which some layers would stay whole."""
        if not self.plan:
            raise VcoreError("this model's DiT has no plan for tensor parallelism, so leave out tp_size")
        if (ranks := self.group.size) > self.most_ranks:
            raise VcoreError(f"tp_size is {ranks}, and this model has heads for at most {self.most_ranks} ranks")

    def _styles(self, module: nn.Module) -> Iterator[tuple[str, Style]]:
        present = dict(module.named_modules())
        return ((name, x) for name, x in self.plan.items() if name in present and x.most_ranks >= self.group.size)

    def cut(self, module: nn.Module) -> None:
        """Replace parameters by their slices. On the meta device, that decides what will be read from the files."""
        for name, style in self._styles(module):
            layer, ranks = module.get_submodule(name), self.group.size
            spans = tuple(style.spans(rank, ranks) for rank in range(ranks))
            for attribute, dim in style.narrow(layer, self.group.rank, ranks).items():
                if (whole := getattr(layer, attribute, None)) is None:
                    continue
                if whole.shape[dim] != sum(x.size for x in style.features):
                    raise ValueError(f"the features in the plan do not add up to those of {name}.{attribute}")
                cut = Cut(tuple(whole.shape), dim, spans, self.group)
                setattr(layer, attribute, with_cut(nn.Parameter(cut.take(whole.detach()), whole.requires_grad), cut))

    def connect(self, module: nn.Module) -> None:
        """Give the loaded layers their collectives, unless they have them."""
        for name, style in self._styles(module):
            style.connect(module, name, self.group)


@dataclass(frozen=True)
class AcrossHeads:
    """A function of tensors [..., width] that must see all heads, for ranks that each have some."""

    function: Any
    group: Group

    def __call__(self, *inputs: Tensor) -> Tensor:
        sizes, rank = self.group.collect(inputs[0].shape[-1]), self.group.rank
        whole = self.function(*(self.group.join(x, sizes, -1) for x in inputs))
        return whole.split(sizes, -1)[rank].contiguous()
