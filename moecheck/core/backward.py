"""The backward pass: a layer's problem with the gradient of its output, and the tensors that are owed a gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.problem import Problem, Projection
from moecheck.core.tensors import require_shape

OF_TOKENS = ("x", "topk_weights")
Gradients = Mapping[str, Tensor | None]  # under the names of `Problem.named_tensors`


@dataclass(frozen=True, eq=False)
class BackwardProblem:
    layer: Problem
    grad_output: Tensor  # [T, H]
    base_gradients: bool = False  # whether the routed experts' weights and biases train too

    def __post_init__(self) -> None:
        p = self.layer
        require_shape("grad_output", self.grad_output, tuple(p.x.shape))
        has_rules = any(q.input_quantization for q in p.projections.values())
        if has_rules or p.fp8_activations or p.padding is not None or p.shared_factors or p.tp_group is not None:
            raise InputError(
                "gradients are not judged with quantized inputs, padding, or factors that experts or ranks share"
            )
        if self.base_gradients and any(q.storage.is_quantized for q in p.projections.values()):
            raise InputError("quantized weights have no gradient: leave out base_gradients")

    @property
    def leaves(self) -> dict[str, Tensor]:
        """In the order in which a backward pass reaches them."""
        parts = ("lora_b", "lora_a", *(("weight", "bias") if self.base_gradients else ()))
        names = [f"{name}.{part}" for name in ("down", "gate", "up") for part in parts]
        tensors = self.layer.named_tensors()
        return {name: tensors[name] for name in ("topk_weights", *names, "x") if name in tensors}

    def with_leaves(self, change: Callable[[Tensor], Tensor]) -> "BackwardProblem":
        changed = {name: change(leaf) for name, leaf in self.leaves.items()}

        def projection(name: str, q: Projection) -> Projection:
            own = {key.partition(".")[2]: each for key, each in changed.items() if key.startswith(f"{name}.")}
            return replace(q, **own)  # type: ignore[arg-type]

        layer = replace(self.layer, x=changed["x"], topk_weights=changed["topk_weights"])
        return replace(self, layer=layer.with_projections(projection))

    def differentiate(self, layer: Callable[[Problem], Tensor]) -> tuple[Tensor, dict[str, Tensor | None]]:
        """The output and the gradients. The leaves must require one."""
        self.clear_gradients()
        with torch.enable_grad():
            output = layer(self.layer)
        return output, self.pulled_back(output)

    def clear_gradients(self) -> None:
        for leaf in self.leaves.values():
            leaf.grad = None

    def pulled_back(self, output: Tensor, retain_graph: bool = False) -> dict[str, Tensor | None]:
        """What is in each `grad` once autograd has added to it."""
        if isinstance(output, Tensor) and output.requires_grad and output.shape == self.grad_output.shape:
            # Given a tensor and not an edge, torch would leave the function mode that poisons new memory.
            root = torch.autograd.graph.get_gradient_edge(output)
            torch.autograd.backward([root], [self.grad_output.to(output.dtype)], retain_graph=retain_graph)
        return {name: leaf.grad for name, leaf in self.leaves.items()}
