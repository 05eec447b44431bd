"""The rounding budget: beside each exact value, the variance that correct rounding could have added to it."""

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.activation_steps import Step, run_steps
from moecheck.oracle.codes import flip_variance, has_no_scale, largest_change, scaling_doubt
from moecheck.oracle.formula import Arithmetic, Site
from moecheck.oracle.matmuls import Matmul, times_squares
from moecheck.oracle.rounding import APPROXIMATE_TANH_ERROR, FUNCTION_ERROR, MEASURED_TANH_ERROR, Contract
from moecheck.oracle.subject import Subject

_Noisy = tuple[Tensor, Tensor | None]  # a value, with its variance if it has any


class Variance(Arithmetic):
    """Its two copies are the value and its variance, which is infinite where a kernel may overflow.

    Errors are taken as independent, so `+` adds both as it should.
    """

    copies = 2
    contract: Contract

    def __init__(self, contract: Contract) -> None:
        self.contract = contract

    def given(self, exact: Tensor) -> Tensor:
        return torch.nn.functional.pad(super().given(exact), (0, 0, 0, 1))

    def round(self, site: Site, value: Tensor) -> Tensor:
        """In place."""
        exact, variance = value.unbind(1)
        squared, largest = exact.square(), torch.finfo(self.contract.format_at(site.place)).max
        variance.add_(self.contract.variance(site.place, squared)).masked_fill_(squared > largest**2, torch.inf)
        return value

    def times(self, value: Tensor, weight: Tensor) -> Tensor:
        (a, a_variance), (b, b_variance) = value.unbind(1), weight.unbind(1)
        return torch.stack([a * b, (a_variance * b.square()).addcmul_(a.square(), b_variance)], 1)

    def quantize(self, s: Subject, name: str, v: Tensor, early: Tensor | None) -> Tensor:
        """With a third copy: the variance that quantizing adds, which no adapter sees."""
        (exact, noise), rule = v.split(1, 1), s.matmuls[name, "weight"].quantization
        assert rule is not None
        if not s.projections[name].input_quantization:
            return torch.cat([v, largest_change(rule, exact, rule.scales(rule.amax(exact))).square() / 3], 1)
        coded = super().quantize(s, name, exact, early)
        flips_others = name != "down" and "down" in s.projections and bool(s.projections["down"].input_quantization)
        added = flip_variance(rule, exact, coded, noise, scaling_doubt(self.contract, rule, exact), flips_others)
        if not rule.has_power_of_two_scales:
            added += self.contract.variance("decoded", coded.square())
        if (is_lost := has_no_scale(self.contract, rule, exact)) is not None:
            added.masked_fill_(is_lost, torch.inf)
        return torch.cat([coded, noise, added], 1)

    def multiply(self, matmul: Matmul, v: Tensor, start: Tensor | None = None, part: int = 0) -> Tensor:
        """An input's error takes both ways, through W and through B·A. So it is passed on once, through their sum."""
        contract, (N, K), (exact, noise, *of_codes) = self.contract, matmul.shape, v.split(1, 1)
        is_noisy, squared = matmul.factor != "a" and bool(noise.any()), [exact.square(), *of_codes]
        passed: Tensor | int = 0
        if is_noisy and matmul.merged:
            (passed,), noise = matmul.merged((noise, times_squares)), noise * matmul.merged.batches().in_none
        if is_noisy:
            squared.append(noise)
        total, sums = matmul((exact, torch.bmm), (torch.cat(squared, 1), times_squares))
        squares, variance = sums[:, :1], sums[:, 1:].sum(1, keepdim=True).add_(passed)
        variance.add_(squares, alpha=contract.scatter(K))
        variance.addcmul_(total, total, value=contract.drift(K, matmul.fp8_inputs) ** 2)
        if contract.slices(K) > 1:
            variance.add_(contract.split_variance(total, squares, N), alpha=contract.split_roundings(K))
            # A partial sum's size is itself a matter of chance, which gives its error a longer tail. A later matmul
            # would average that away. After the last, one rounding more covers it.
            if matmul.is_last:
                variance += contract.variance("split_k", squares)
            variance.masked_fill_(squares > (torch.finfo(contract.format_at("split_k")).max / 6) ** 2, torch.inf)
        return torch.cat([total, variance], 1)

    def weight_error(self, matmul: Matmul, place: str, v: Tensor) -> Tensor:
        (variance,) = matmul(
            (v[:, :1].square(), lambda v2, w: torch.bmm(v2, self.contract.variance(place, w.square())))
        )
        return torch.nn.functional.pad(variance, (0, 0, 1, 0))

    def carried(self, matmul: Matmul, start: Tensor) -> Tensor:
        """In place."""
        (drift, scatter), (exact, variance) = self.contract.carried(matmul.shape[1]), start.unbind(1)
        variance.addcmul_(exact, exact, value=drift**2 + scatter)
        return start

    def round_hidden(self, site: Site, hidden: Tensor, weight: Tensor) -> tuple[Tensor, None, Tensor]:
        """In float16, the routing weight brings the values closer to the subnormals."""
        if self.contract.format_at(site.place) == torch.float16:
            fixed = self.contract.variance(site.place, weight.new_zeros(())) / weight[:, 0].square().clamp(min=1e-60)
            hidden[:, 1] += (fixed - self.contract.variance(site.place, hidden[:, 0].square())).clamp_(min=0)
        return self.round(site, hidden), None, weight

    def add_up(self, site: Site, terms: Tensor) -> Tensor:
        """In a random order, the partial sums of k terms have a mean square of (2·total² + Σ terms²)·(k + 1)/6k."""
        k, total = terms.shape[1], terms.sum(1)
        mean_square = terms[:, :, 0].square().sum(1).add_(total[:, 0].square(), alpha=2) * ((k + 1) / (6 * k))
        total[:, 1].add_(self.contract.variance(site.place, mean_square), alpha=k - 1)
        return total

    def activate(self, f: Activation, gate: Tensor, up: Tensor) -> Tensor:
        """An input's variance passes through as the swing over ±2σ, which unlike a slope also serves at a clamp."""
        (gate, gate_variance), (up, up_variance) = gate.unbind(1), up.unbind(1)
        hidden, signs = f.gating(gate, up), gate.new_tensor([-2, 2])[:, None, None]
        exact: list[_Noisy] = [(gate, None), (up, None)]
        _, variance = run_steps(f, exact[0], exact[1], self._step)
        variance = torch.zeros_like(hidden) if variance is None else variance
        for moved in ((gate + signs * gate_variance.sqrt(), up), (gate, up + signs * up_variance.sqrt())):
            variance = variance + (f.gating(*moved) - hidden).square_().expand(2, -1, -1).amax(0) / 4
        return torch.stack([hidden, variance.masked_fill_(~(gate_variance + up_variance).isfinite(), torch.inf)], 1)

    def _step(self, step: Step, given: dict[int, _Noisy]) -> _Noisy:
        """The variance that the steps themselves add, for exact inputs."""
        contract, values = self.contract, {number: value for number, (value, _) in given.items()}
        result, parts = step(values), []
        if not result.is_floating_point():
            return result, None
        for number in step.operands:
            value, variance = given[number]
            if step.is_approximate:  # the hardware's function is given a rounded multiple of the argument
                variance = contract.variance("activation", value.square()).add_(0 if variance is None else variance)
            if variance is not None:
                parts.append((step(values | {number: value + variance.sqrt()}) - result).square_())
        if step.rounds:  # a sigmoid is itself an exponential and a division, and a constant is rounded too
            roundings = 2 if step.name == "sigmoid" or any(type(each) is float for each in step.arguments) else 1
            parts.append(contract.variance("activation", result.square()).mul_(roundings))
        if step.is_approximate:
            parts.append(result.square() * FUNCTION_ERROR**2)
        if step.name == "tanh":
            parts.append(self._of_hardware_tanh(result.abs()))
        if step.name == "sigmoid" and contract.allows_tanh_sigmoid:
            # (1 + tanh)/2 cancels for a negative argument, which leaves the absolute error of the tanh.
            # Rounding never moves that further than to ±1, which every format holds.
            size = (2 * result - 1).abs_()
            rounding = torch.minimum(contract.variance("tanh_sigmoid", size.square()), (1 - size).square())
            parts.append((rounding + (FUNCTION_ERROR * size).square() + self._of_hardware_tanh(size)) / 4)
        return result, sum(parts[1:], parts[0]) if parts else None

    def _of_hardware_tanh(self, size: Tensor) -> Tensor:
        if not self.contract.declares("approximate_tanh"):
            return torch.zeros_like(size)
        promised = torch.minimum((APPROXIMATE_TANH_ERROR * size).square() / 3, (1 - size).square())
        return promised.addcmul_(size, size, value=MEASURED_TANH_ERROR**2 / 3)
