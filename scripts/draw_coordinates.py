"""Draw the figure in docs/coordinates.md, using the results of `affine_grid`."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import stn.functional as SF

IMAGE = torch.tensor([[(x + y) % 2 for x in range(4)] for y in range(4)]).float()


def draw(axes: Axes, title: str, theta: list[list[float]], align_corners: bool) -> None:
    edge = 4 / 3 if align_corners else 1
    axes.imshow(IMAGE, cmap="Grays", vmin=-0.3, vmax=4, extent=(-edge, edge, edge, -edge))
    matrix = torch.tensor([theta])
    x, y = SF.affine_grid(matrix, (1, 1, 4, 4), align_corners)[0].flatten(0, 1).T
    corners = SF.affine_grid(matrix, (1, 1, 2, 2), True).view(4, 2)[[0, 1, 3, 2, 0]]
    axes.plot(*corners.T, color="C1", label="the output's [-1, 1]")
    axes.plot(x, y, "o", color="C0", label="where its 4x4 pixels read")
    axes.plot(x[0], y[0], "s", color="C3", label="its top left pixel")
    axes.set(xlim=(-1.45, 1.45), ylim=(1.45, -1.45), xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    axes.set(xlabel="x", ylabel="y")
    axes.set_title(title, fontsize=9)


def main() -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    plain, aligned, rotated = figure.subplots(1, 3)
    identity, rotation = [[1.0, 0, 0], [0, 1.0, 0]], [[0.5, -0.3, 0.3], [0.3, 0.5, 0]]
    draw(plain, "identity, align_corners=False", identity, False)
    draw(aligned, "identity, align_corners=True", identity, True)
    draw(rotated, f"theta = {rotation}", rotation, False)
    figure.legend(*plain.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(Path(__file__).parents[1] / "docs/images/coordinates.png", dpi=100)


if __name__ == "__main__":
    main()
