"""Where a model's time goes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerTime:
    name: str  # of the first node that the layer comes from
    workload: str
    seconds: float
    flops: int
    tuned: bool


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table with a row for each layer, in the order in which they run."""

    layers: tuple[LayerTime, ...]

    @property
    def seconds(self) -> float:
        return sum(layer.seconds for layer in self.layers)

    def __repr__(self) -> str:
        total = LayerTime("total", "", self.seconds, sum(layer.flops for layer in self.layers), True)
        rows = [["layer", "workload", "ms", "share", "GFLOP/s", ""], *map(self._cells, (*self.layers, total))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><", widths, strict=True))
            for row in rows
        )
        return "\n".join(map(str.rstrip, lines))

    def _cells(self, layer: LayerTime) -> list[str]:
        seconds = max(layer.seconds, 1e-9)
        name = "".join(letter if letter.isprintable() else " " for letter in layer.name)
        figures = (
            f"{seconds * 1e3:.3f}",
            f"{seconds / max(self.seconds, 1e-9):.1%}",
            f"{layer.flops / seconds / 1e9:.1f}",
        )
        return [name, layer.workload, *figures, "" if layer.tuned else "untuned"]
