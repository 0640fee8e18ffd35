"""Numeric field types with the range that each allows."""

from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0), Lt(float("inf"))]
NonNegative = Annotated[float, Ge(0), Lt(float("inf"))]
Fraction = Annotated[float, Ge(0), Lt(1)]

# Sizes that cost time or memory before anything could refuse them. Each limit is far above any real run's.
MAX_ROWS = 2**18
MAX_STEP_TOKENS = 2**28
MAX_VOCAB = 2**24
MAX_LAYERS = 2**11
MAX_WIDTH = 2**16
MAX_FFN_WIDTH = 2**19

RowCount = Annotated[int, Ge(1), Le(MAX_ROWS)]
Length = Annotated[int, Ge(1), Le(2**24)]  # in tokens
Steps = Annotated[int, Ge(1), Le(10**18)]
StepsOrZero = Annotated[int, Ge(0), Le(10**18)]
Seconds = Annotated[float, Gt(0), Le(10**9)]
VocabSize = Annotated[int, Ge(1), Le(MAX_VOCAB)]
Layers = Annotated[int, Ge(1), Le(MAX_LAYERS)]
Width = Annotated[int, Ge(1), Le(MAX_WIDTH)]
FfnWidth = Annotated[int, Ge(1), Le(MAX_FFN_WIDTH)]
Heads = Annotated[int, Ge(1), Le(2**12)]
Devices = Annotated[int, Ge(1), Le(2**20)]  # of a cluster
Processes = Annotated[int, Ge(1), Le(2**10)]  # on one machine
