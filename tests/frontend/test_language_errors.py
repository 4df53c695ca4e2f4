"""Every message of the language, and that nothing else is ever raised."""

import random
import re

import numpy as np
import pytest

from fusec.errors import FusecError, FusecTypeError, FusecValueError
from fusec.frontend.language import parse
from fusec.frontend.language.functions import BUILT_INS, TYPES
from tests.kits.language_programs import PROGRAMS, f32, f64, ints, run, trace

# In each text, @ marks where the caret must point.
IN_THE_TEXT = [
    # Characters and tokens
    ("Y(i) = X(i) @$ 2", "unexpected character '$'"),
    ("Y(i) = X(i) @\u2212 2", "unexpected character '\u2212' (MINUS SIGN)"),
    ("Y(i) = a@\u00d7X(i)", "(MULTIPLICATION SIGN)"),
    ("Y(i) = X(i)@\x00", "unexpected character '\\x00' (unprintable)"),
    ("Y(i) = @1.0f * X(i)", "1.0f is not a number: numbers take no suffix"),
    ("Y(i) = X(i) where i in @0..4", "write a range as start:stop"),
    ("y = @18446744073709551616", "does not fit in 64 bits"),
    # Habits from other languages
    ("Y(i) = X(i) *@* 2", "write pow(x, y)"),
    ("Y(i) = X(i) @^ 2", "write pow(x, y)"),
    ("Y(i) = X(i) /@/ twice", "a comment starts with #"),
    ("@// first\nY(i) = X(i)", "a comment starts with #"),
    ("Y@[i] = X[i]", "subscripts go in parentheses"),
    ("Y(i) = X(i) > 0 @& X(i) < 1", "the logical operators are &&, || and !"),
    ("Y(i) = (X(i) > 0 @and X(i) < 1)", "the logical operators are &&, || and !"),
    ("Y(i) = X(i) > 0 and @X(i) < 1", "the logical operators are &&, || and !"),
    ("y @max =! X(i)", "an assignment operator has no blank inside"),
    ("Y(i) @/= X(i)", "there is no /="),
    ("Y(i) = X(i) @=< 2", "write <= or >="),
    ("Y(i) = X(i) @def f(X) -> Y { Y = X }", "either defs or bare statements"),
    # Grammar
    ("Y(i) = X(i) +@", "the text ends too soon: expected a value"),
    ("Y(i) = @+X(i)", "unexpected '+': expected a value"),
    ("Y(i) = X(i\n@Z(i) = 1", "unexpected 'Z': expected ',' or ')'"),
    ("Y(i) = X(i)@)", "expected a new statement"),
    ("Y(i) @X(i)", "expected an assignment such as = or +=!"),
    ("Y(i) = X(i) where i @0:3", "expected '=' or 'in'"),
    ("Y(i) = X(i) > 0 ? 1@", "expected ':'"),
    ("def f(X) @{ Y = X }", "expected '->'"),
    ("def f(float(N @+ 1) X) -> Y { Y = X }", "expected ',' or ')'"),
    ("def f(X) -> Y { Y = X@", "the text ends too soon: expected '}'"),
    ("@# nothing = here", "the text holds no def and no statement"),
    # Signatures
    ("def f(X) -> Y { Y = X } def @f(X) -> Y { Y = X }", "there is already a def named f"),
    ("def f(X, @X) -> Y { Y = X }", "X is declared twice"),
    ("def f(X) -> @X { X = 1 }", "X is declared twice"),
    ("def f(@real(N) X) -> Y { Y = 1 }", "real is not a type; the types are bool, int8"),
    ("def f(float(@2.5) X) -> Y { Y = 1 }", "a size is a name or a whole number"),
    ("def f(float(@X) X) -> Y { Y = 1 }", "X is both a tensor and a size"),
    ("def f(float(N) @max) -> Y { Y = 1 }", "max is a reserved word"),
    ("def @f(X) -> () { }", "f has no result"),
    ("def f(X) -> (Y, @Z) { Y = X }", "no statement writes the result Z"),
    # Statements
    ("def f(X) -> Y { @X = 1 }", "X is an input and cannot be written"),
    ("def f(float(N) X) -> Y { @N = 1 }", "N is a size and cannot be written"),
    ("Y(@0) = X(0)", "a subscript on the left of = must be a bare index"),
    ("Y(i, @i) = X(i)", "index i stands twice on the left"),
    ("def f(float(N) X) -> Y { Y(@N) = X(N) }", "N is a size and cannot also be an index"),
    ("Y(i) = A(i, @k)", "index k is not on the left; to reduce over it, write +=!"),
    ("def f(X) -> Y { Y(i) = X(i) * @tpyo }", "index tpyo is not on the left"),
    ("def f(X) -> Y { Y(i) = @Y(i) + X(i) }", "Y is read before a statement has written it"),
    ("def f(X) -> Y { Y(i) = @gelu(X(i)) }", "there is no tensor or function named gelu"),
    ("def g(X) -> Y { Y = X } def f(X) -> Y { Y = @g(X) }", "a def cannot be called"),
    ("T(i) @+= X(i); Y(i) = T(i)", "the temporary T holds nothing yet; write +=! to start afresh"),
    ("def f(float(M,N) A) -> Y { Y(i) = @A(i) }", "A has 2 dimensions but is given 1 subscript"),
    ("Y(i) = X(i) * @X", "X has 1 dimension but is given 0 subscripts"),
    ("Y(i) = X(i); @Y(i,j) = A(i,j)", "Y has 1 dimension but is given 2 subscripts"),
    ("def f(float(N) X) -> y { y = @X.1 }", "X has 1 dimension, numbered from 0"),
    ("Y(i) = @pow(X(i))", "pow takes 2 arguments, not 1"),
    ("def f(X) -> Y { Y(...) = exp(@...) }", "... can only be a subscript"),
    ("Y(...) = X(..., @...)", "... can stand only once"),
    # Clauses and ranges
    ("Y(i) = X(i) where i in 0:2, @i in 0:3", "index i already has a range"),
    ("y +=! d where d = 1, @d in 0:3", "d names an expression and cannot be given a range"),
    ("y = d where d = 1, @d = 2", "d is already bound"),
    ("Y(i) = X(i) where @i = 2", "i is already in use as an index"),
    ("def f(X) -> Y { Y = 1 where @X = 2 }", "X is a tensor and cannot also be bound to an expression"),
    ("Y(i) +=! A(i,k) where k in 0:@i", "bounds are made of whole numbers, sizes and scalar inputs only"),
    ("y +=! X(k) where k in 0:@J(0)", "bounds are made of whole numbers"),
    ("Y(i) +=! X(i + @k)", "cannot infer the range of index k; give it one with 'where k in start:stop'"),
    ("Y(@i) = X(i / 2)", "cannot infer the range of index i"),
    ("Y(i, @j) = X(i)", "cannot infer the range of index j"),
    ("Y(@...) = 1", "... stands in no tensor on the right"),
]

IN_THE_TYPES = [
    ("Y(@X(i)) +=! X(i)", "a subscript of Y is float32; convert it with int32(...)"),
    ("Y(i) = X(@X(i))", "a subscript of X is float32; convert it with int32(...)"),
    ("Y(i) = @X(i) ? 1 : 0", "? needs a bool, not float32; compare, as in x != 0"),
    ("Y(i) = !@X(i)", "! needs a bool"),
    ("Y(i) = Z(i) @< 0", "< is not defined for complex numbers"),
    ("Y @max=! Z(i)", "max=! is not defined for complex64"),
    ("Y @-=! X(i) > 0", "-=! is not defined for bool"),
    ("Y +=! X(i) where i in 0:@g", "a range's bound must be an integer, not float32"),
    ("Y(i) = int32(X(i)) @Y(i) += X(i)", "Y holds int32 and cannot take float32"),
    ("@S = double(g) Y = S", "S is declared float32, too narrow for float64"),
]

VECTOR = "def f(float(N) X, int8 s) -> Y { Y(i) = X(i) * s }"

IN_THE_CALL = [
    ("Y(@To(e), u) +=! M(e, u)", (ints(2, 3), f32(3, 2)), "nothing says how long Y is along this subscript"),
    ("C(i,j) +=! A(i,k) * B(@k,j)", (f32(2, 64), f32(48, 2)), "index k is 64 in A but 48 in B"),
    ("def f(A, B) -> c { c +=! A(k) * B(@k) }", (f32(3), f32(1)), "index k is 3 in A but 1 in B"),
    ("t +=! A(i,@i)", (f32(2, 3),), "index i is 2 in A but 3 in A"),
    ("T(i) = X(i + 1); Y(i) = T(i) - X(@i)", (f32(4),), "index i is 3 in T but 4 in X"),
    ("Y(...) = A(...) + @B(...)", (f32(2, 3), f32(3)), "... is 2 dimensions in A but 1 in B"),
    ("Y(...) = A(...) + B(@...)", (f32(2, 3), f32(2, 4)), "index ...[1] is 3 in A but 4 in B"),
    ("Y(i) = @X(i)", (f32(2, 2),), "X has 2 dimensions but is given 1 subscript"),
    ("Y(i) = @X(i)", (1.0,), "X has 0 dimensions but is given 1 subscript"),
    ("y = @x", (f32(2),), "x has 1 dimension but is given 0 subscripts"),
    ("y = @X.2", (f32(2),), "X has 1 dimension, numbered from 0"),
    ("Y(i) = X(i); @Y(...) = A(...)", (f32(2), f32(2, 2)), "Y has 1 dimension but is given 2 subscripts"),
    (VECTOR.replace("X,", "@X,"), (f32(2, 2), 1), "X is declared with 1 dimension but has 2"),
    (VECTOR.replace("X,", "@X,"), (f64(2), 1), "X is declared float32 but is given float64"),
    (VECTOR.replace("X,", "@X,"), ("x", 1), "X must be an array or a number, not str"),
    (VECTOR.replace("s)", "@s)"), (f32(2), 1.5), "s is declared int8 but is given 1.5"),
    (VECTOR.replace("s)", "@s)"), (f32(2), 200), "the value of s does not fit in int8"),
    ("def f(float(N) A, float(@N) B) -> y { y = 1 }", (f32(2), f32(3)), "size N is 2 in A but 3 in B"),
    ("def f(float(@3) A) -> y { y = 1 }", (f32(2),), "dimension 0 of A is declared as 3 but is 2"),
    ("def f(float(N) X) -> (float(@N) Y) { Y(i) = X(i + 1) }", (f32(3),), "size N is 3 in X but 2 in Y"),
    ("Y(i) = X(@i) where i in 0:5", (f32(4),), "this subscript reaches 4, but dimension 0 of X has the range 0:4"),
    ("Y(i,j) = X(i) * X(j) * X(i @+ j)", (f32(4),), "this subscript reaches 6"),
    ("y = X(@-1)", (f32(4),), "this subscript reaches -1"),
    ("Y(i) = T(J(i), @2)", (f32(4, 2), ints(4, 3)), "dimension 1 of T has the range 0:2"),
    ("Y(@i) = X(i - 1)", (f32(4),), "the result Y must start at 0, but index i starts at 1; shift the subscripts"),
    ("Y(i) +=! X(3 * i @+ k) * F(k)", (f32(3), f32(5)), "no value of index i keeps this subscript within dimension 0"),
    ("y +=! X(k) where k in @9:2", (f32(4),), "the range of k is 9:2, which runs backwards"),
    ("y +=! k where k in 0:@n", (2**62,), "whole numbers below 2^62"),
    ("Y(@i) = X(s * i)", (f32(4), 0), "cannot infer the range of index i"),
    ("Y(i) @+= X(i)", (f32(4),), "Y holds nothing to accumulate into; pass out=, or write +=! to start afresh"),
]

PAST_THE_LIMITS = [
    ("y = 1" + " " * 500_000, "characters in a program: the limit is 500,000"),
    ("y = " + "(" * 100_000, "open parentheses: the limit is 1,000"),
    ("y = 1;" * 5001, "statements in a def: the limit is 5,000"),
    ("y = " + "+".join(f"x{n}" for n in range(1001)), "inputs: the limit is 1,000"),
    ("y = " + "+".join(["X(0)"] * 5001), "operands in a statement: the limit is 5,000"),
    ("y = X(" + "0," * 65 + ")", "subscripts: the limit is 64"),
]


def assert_points(error, marked, cause):
    before = marked[: marked.index("@")].split("\n")
    head, line, caret = str(error).split("\n")
    assert head.startswith(f"line {len(before)}, column {len(before[-1]) + 1}: ")
    assert cause in head
    assert caret.strip() == "^"
    assert line[: len(caret) - 1].endswith(before[-1][-60:])
    assert error.__cause__ is None and (error.__suppress_context__ or error.__context__ is None)


@pytest.mark.parametrize(("marked", "cause"), IN_THE_TEXT)
def test_mistakes_in_the_text(marked, cause):
    with pytest.raises(FusecValueError) as caught:
        parse(marked.replace("@", ""))
    assert_points(caught.value, marked, cause)


@pytest.mark.parametrize(("statements", "cause"), IN_THE_TYPES)
def test_mistakes_in_types_need_no_call(statements, cause):
    marked = f"def f(float(N) X, complex64(N) Z, float g) -> (Y, float S) {{\n{statements} S = g\n}}"
    with pytest.raises(FusecTypeError) as caught:
        parse(marked.replace("@", ""))
    assert_points(caught.value, marked, cause)


@pytest.mark.parametrize(("marked", "arguments", "cause"), IN_THE_CALL, ids=[each[2] for each in IN_THE_CALL])
def test_mistakes_in_the_call(marked, arguments, cause):
    text = marked.replace("@", "")
    parse(text)
    with pytest.raises(FusecError) as caught:
        trace(text, *arguments)
    assert_points(caught.value, marked, cause)


def test_out_must_have_the_shape_of_what_accumulates_into_it():
    with pytest.raises(FusecValueError, match=re.escape("Y has the shape (4,), but its out= array has (3,)")):
        trace("Y(i) += X(i)", f32(4), out=(f32(3),))


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((1,), {}, "b is missing"),
        ((1, 2, 3), {}, "it is given 3"),
        ((1, 2), {"a": 3}, "a is given twice"),
        ((1,), {"c": 3}, "none is named 'c'"),
    ],
)
def test_wrong_arguments(args, kwargs, cause):
    with pytest.raises(FusecTypeError, match=re.escape(f"f takes 2 arguments (a, b), but {cause}")):
        trace("def f(a, b) -> y { y = a + b }", *args, **kwargs)


@pytest.mark.parametrize(("text", "cause"), PAST_THE_LIMITS, ids=[each[1] for each in PAST_THE_LIMITS])
def test_limits(text, cause):
    with pytest.raises(FusecValueError, match=f"too many {cause}") as caught:
        parse(text)
    assert len(str(caught.value)) < 400


def test_the_caret_stands_under_the_mistake_whatever_the_line_holds():
    with pytest.raises(FusecValueError) as caught:
        parse("\ufeff# e\u0301\r\n\t和(i) = e\u0301(i) $\r\n")
    assert str(caught.value) == "line 2, column 14: unexpected character '$'\n     和(i) = é(i) $\n" + " " * 18 + "^"


MARKS = "( ) ( ) { } , , ; : ? -> ... = += +=! -=! *=! max=! min= <=> + - * / % ! < == && || # \n \u0301 \ud800 \\ '"
NUMBERS = "0 1 2 -1 0.5 1e999 0x .1 4611686018427387903 18446744073709551615"
WORDS = f"def where in exists i j k n X Y N X.0 inf é {MARKS} {NUMBERS}".split(" ")


def mutated(text, generator):
    tokens = re.findall(r"\n|\w+\.?\d*|[-+*<>=!&|.]+|\S", text)
    for _ in range(generator.randint(1, 2)):
        at = generator.randrange(len(tokens))
        alike = [token for token in tokens if token[0].isalnum() == tokens[at][0].isalnum()]
        new = generator.choice(generator.choice([alike, alike, alike, WORDS, [*BUILT_INS, *TYPES]]))
        tokens[at : at + 1] = generator.choice([[new], [new], [new], [], [new, tokens[at]]])
    return " ".join(tokens)


def test_mutated_programs_raise_only_fusec_errors_or_give_sound_graphs():
    generator, accepted = random.Random(1), 0
    for _ in range(2000):
        text, arguments, _ = generator.choice(list(PROGRAMS.values()))
        try:
            trace(mutated(text, generator), *arguments)
            accepted += 1
        except (FusecValueError, FusecTypeError):
            pass
    assert 100 < accepted < 1900


def random_expression(generator, depth):
    def inner():
        return random_expression(generator, depth - 1)

    if not depth or generator.random() < 0.2:
        return generator.choice(["i", "k", "s", "X(i)", "J(k)", "X.0", "0", "-1", "3", "0.5", "1e300", "5000000000"])
    name = generator.choice(list(BUILT_INS))
    return generator.choice(
        [
            lambda: f"({inner()} {generator.choice(['+', '-', '*', '/', '%', '<', '=='])} {inner()})",
            lambda: f"({inner()} > 0 ? {inner()} : -{inner()})",
            lambda: f"{generator.choice(['X', 'J', *TYPES])}({inner()})",
            lambda: f"{name}({', '.join(inner() for _ in range(BUILT_INS[name].arity))})",
        ]
    )()


def test_random_expressions_of_every_type_give_sound_graphs():
    pytest.importorskip("ml_dtypes")
    generator, accepted = random.Random(2), 0
    for _ in range(600):
        first, second = (generator.choice(list(TYPES)) for _ in range(2))
        inputs = generator.choice([f"{first}(N) X, {second}(N) J, int s", "X, J, s"])
        operator = generator.choice(["+=!", "-=!", "*=!", "max=!", "min="])
        body = f"Y(i) = J(i)  Y(i) {operator} {random_expression(generator, 3)} where i in 0:3, k in 0:3"
        arrays = [np.arange(3).astype(TYPES[name].numpy) for name in (first, second)]
        try:
            assert run(f"def f({inputs}) -> Y {{ {body} }}", *arrays, 2).shape == (3,)
            accepted += 1
        except (FusecValueError, FusecTypeError):
            pass
    assert accepted > 150
