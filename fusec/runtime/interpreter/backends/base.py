"""What the interpreter asks of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from fusec.ir.dtypes import DType
from fusec.runtime.interpreter.steps import Binder, Instruction, Scalar, Slots, Step, View

Getter = Callable[[Slots], Any]


class Rates(NamedTuple):
    """Rough times in seconds. They choose between ways to do a product, and add up to the estimate of a run."""

    call: float
    byte: float
    """For each byte that a step reads or writes in the order in which it lies."""
    strided: float
    """For each element of a copy that changes the fastest axis."""
    row: float
    """For each run of adjacent elements in a copy."""
    function: float
    """For each value of an elementary function."""
    flop: float
    """For each flop of a large float64 matrix product."""
    matrix: float
    """For each matrix of a batch."""
    tile: int
    """A matrix product takes as long as if each of its sides were longer by this."""
    direct: float = 0
    """The least for each term of a `contraction`."""
    depth: float = 0
    """For each term of one sum, in a batch. A GPU does not share a batch's sums among its processors."""

    def term(self, dtype: DType) -> float:
        """For each term of a large matrix product."""
        return self.flop * dtype.real.itemsize / 4 * (4 if dtype.kind == "c" else 1)


class Matrices(NamedTuple):
    """How a library multiplies matrices. Its operands have batch dimensions, then rows and columns.

    They are (a, b, result), or where the backend `scales`, (a, b, alpha, beta, workspace, result).
    """

    bind: Binder
    batch_rank: int
    """How many batch dimensions one call takes. The others are loops in Python."""
    workspace_bytes: int = 0


class Contraction(NamedTuple):
    """One call that contracts operands in any layout. Its operands are as those of Matrices."""

    bind: Binder
    seconds: float
    workspace_bytes: int = 0


class Backend(ABC):
    """One library on one device. A method gives None for what the library lacks, or defines in another way."""

    name: str
    rates: Rates
    cache_bytes: int | None = None
    """The size of temporaries that stay in the cache from one step to the next, if chunks so small pay."""
    chunk_bytes: int
    """Temporaries above this size are made in chunks if they can be, to save memory."""
    has_negative_strides = True
    most_dimensions = 32
    takes_any_position = True
    """Whether `take` stays within its table whatever the positions are."""
    takes_zeros = False
    """Whether it also gives 0 for those that are out of range."""
    has_shorthands = False
    """Whether it has the operators `sigmoid` and `threshold`, and takes a step on halves in float32."""
    host: Backend | None = None
    """NumPy, if it can work on the same memory."""
    scales = False
    """Whether products take alpha and beta, and operands and results of half types."""
    search_effort: float = 1
    """The share of the compiler's time that the search for a network's path gets."""

    @abstractmethod
    def getter(self, view: View, is_result: bool) -> Getter:
        """Makes the library's array for a view, which owns nothing."""

    @abstractmethod
    def elementwise(self, operator: str, source: DType, dtype: DType, points: int) -> Binder | None:
        """An operator on arguments of the dtype `source`. A cast to the same dtype is a copy."""

    @abstractmethod
    def reduction(self, reducer: str, dtype: DType, dimensions: tuple[int, ...], terms: int) -> Binder | None:
        """The result is dense, and has the operand's other dimensions in their order."""

    @abstractmethod
    def arange(self) -> Binder:
        """The operands are the first value, the step, and the int64 result."""

    @abstractmethod
    def take(self, dimension: int) -> Binder:
        """The operands are a dense table, a vector of positions, and the dense result."""

    @abstractmethod
    def scatter(self, reducer: str, dtype: DType) -> Binder | None:
        """The operands are a vector of keys, a dense matrix with a row of terms for each, and the dense result.

        A key is the number of a row of the result, or else is greater than any, and then its terms are lost.
        The result must be the same in each run, and a GPU must not be waited for.
        """

    @abstractmethod
    def put(self) -> Binder:
        """As `scatter`, but each row replaces the result's, which may have any strides. Keys do not repeat."""

    @abstractmethod
    def zero_where(self) -> Binder:
        """The operands are a mask that broadcasts, and the array that is set to 0 where the mask is true."""

    def matrices(self, dtype: DType, points: int, may_round: bool) -> Matrices | None:
        """The result's columns are adjacent, unless there is only one."""
        return None

    def contraction(self, a: View, b: View, result: View, may_round: bool, rival: float) -> Contraction | None:
        """A contraction in one call, if there is one that takes fewer seconds than its `rival`."""
        return None

    def is_small(self, points: int) -> bool:
        """Whether `contraction` is the best way for any product of so few terms."""
        return False

    def longest_slow_row(self, reducer: str) -> int:
        """Up to this length, a reduction spends more time on each row than elementwise steps would on its terms."""
        return 0

    def takes_scalar(self, operator: str, position: int, dtype: DType) -> bool:
        """Whether this argument may be a number. Else it is first stored in an array."""
        return True

    def scalar_getter(self, scalar: Scalar) -> Getter:
        constant = scalar.constant
        return (lambda _: constant) if scalar.slot is None else itemgetter(scalar.slot)

    def guarded(self, run: Callable[..., None]) -> Callable[..., None]:
        """Wraps a whole run, so that the caller's settings do not reach the steps."""
        return run

    def startup_seconds(self, steps: Sequence[Step]) -> float:
        """What the library may spend on its own compiler, when these steps first run."""
        return 0

    def calling(self, function: Callable[..., Any]) -> Binder:
        """Steps that call `function(*arguments, out=result)`."""

        def bind(operands: Sequence[Any]) -> Instruction:
            result = self.getter(operands[-1], True)
            getters = [self.getter(x, False) if type(x) is View else self.scalar_getter(x) for x in operands[:-1]]
            if len(getters) == 1:
                (only,) = getters
                return lambda slots: function(only(slots), out=result(slots))
            if len(getters) == 2:
                left, right = getters
                return lambda slots: function(left(slots), right(slots), out=result(slots))
            return lambda slots: function(*[get(slots) for get in getters], out=result(slots))

        return bind
