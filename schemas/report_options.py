from typing import Literal, get_args

#: What a report can add to the gap.
Analysis = Literal["pairs", "umap", "lens", "redundancy", "compare"]
ANALYSES: tuple[Analysis, ...] = get_args(Analysis)
FIGURE_FORMATS = ("pdf", "svg", "png")
TABLE_FORMATS = ("csv", "tex")
