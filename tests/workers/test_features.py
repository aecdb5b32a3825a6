"""Tokens whose vectors are means of rows, on every backend."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from helpers import MODES
from rayvec_workers.kernels import Backend
from rayvec_workers.kernels.cpu.composing import Composer
from rayvec_workers.kernels.features import FeatureKernel
from rayvec_workers.kernels.gpu.composing import DeviceComposer
from rayvec_workers.method.stiffness import Stiffness, stiffest
from rayvec_workers.records import Features, LocalTable, Touched, Vocabulary
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads
from reference import Case, make_model

WORDS, SHARED = 12, 5


def features_of(lists):
    return Features(np.cumsum([0, *map(len, lists)]), np.concatenate(lists).astype(np.int32))


def random_rows(rng, words=WORDS, shared=SHARED):
    """A word's own row, and up to four shared ones, which may repeat."""
    return [[word, *rng.integers(shared, size=word % 5) + words] for word in range(words)]


def commonness(lists):
    """For each row, the share of the words that have it; 0 for their own rows."""
    rows = np.concatenate([it[1:] for it in lists]).astype(int)
    return np.bincount(rows) / len(lists)


def gradients(case, lists, on_device):
    """Of the batch's whole loss. A row gets the whole gradient of each vector that it is in,
    and a word's own row more, by how common its other rows are."""
    tables = [torch.tensor(it, dtype=torch.float64, requires_grad=True) for it in case.tables]

    def mean(rows):
        return rows.mean(0).detach() + rows.sum(0) - rows.sum(0).detach()

    v, u = (
        table if own is None else torch.stack([mean(table[np.array(it)]) for it in own])
        for table, own in zip(tables, lists, strict=True)
    )
    total = sum(float(case.rates[it.piece]) * it.loss(v, u) for it in case.terms(on_device))
    found = [it.numpy() for it in torch.autograd.grad(total, tables)]
    for gradient, own in zip(found, lists, strict=True):
        for rows in own or ():
            gradient[rows[0]] *= 1 + commonness(own)[rows].sum()
    return found


@pytest.mark.parametrize("backend", ["numba", "torch", "triton"])
@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_changes_agree_with_autograd(architecture, loss, backend):
    """At a tiny rate, the steps add up to the gradient at the start."""
    if backend == "triton":
        pytest.importorskip("triton")
    rng = np.random.default_rng(0)
    lists = [random_rows(rng), random_rows(rng) if loss == "ns" else None]
    model = make_model(WORDS, 21, architecture, loss, window=3)
    model = dataclasses.replace(model, feature_rows=(SHARED, SHARED * (loss == "ns")))
    case = Case(model, [[rng.integers(WORDS, size=n).tolist()] for n in (7, 1, 5)])
    case.rates *= 5e-3
    words = Vocabulary(case.counts, features=[it and features_of(it) for it in lists])
    inner = case.kernel(Backend(backend))
    inner.in_flight = 1
    case.attach(kernel := FeatureKernel(inner, model, words, case.objective, Threads(1)))
    kernel.stretch = (
        3 if case.objective.in_blocks and backend != "numba" else 2
    )  # as `terms` cuts it
    trained = case.trained(kernel)[0]
    wanted = gradients(case, lists, on_device=backend != "numba")
    for after, before, gradient in zip(trained, case.tables, wanted, strict=True):
        np.testing.assert_allclose(after - before, -gradient, atol=0.01 * abs(gradient).max())
    assert (trained[0][WORDS:] != case.tables[0][WORDS:]).any()


@pytest.mark.parametrize(
    ("make", "threads"),
    [(Composer, 1), (Composer, 3), (functools.partial(DeviceComposer, torch.device("cpu")), 1)],
)
def test_a_shared_row_is_damped_by_direction(make, threads):
    rng, words, shared, dim = np.random.default_rng(0), 2000, 300, 20
    lists, frozen = random_rows(rng, words, shared), np.arange(words + shared) % 7 == 0
    composer = make(features_of(lists), words, words + shared, Threads(threads))
    table = LocalTable(
        aligned_rows(words + shared, 32), np.arange(words + shared, dtype=np.int32), frozen
    )
    table.rows[:, :dim] = before = rng.normal(size=(words + shared, dim)).astype(np.float32)
    ids, loads = np.arange(0, words, 2, dtype=np.int32), rng.random(1000).astype(np.float32)
    vectors = composer.compose(table, ids)
    means = [before[lists[word]].mean(axis=0) for word in ids]
    np.testing.assert_allclose(vectors.take(ids)[:, :dim], means, atol=1e-6)

    np.asarray(vectors.rows)[:, :dim] += (
        changes := rng.normal(size=(len(ids), dim)).astype(np.float32)
    )
    directions = np.linalg.qr(rng.normal(size=(dim, dim))).Q.astype(np.float32)
    values = np.float32([9, 5, 3, 2, 1, 0.8, 0.7, *[0.6] * (dim - 7)])
    composer.hand_back(table, loads, Stiffness(directions[:, :8], values[:8]))
    composer.sync()
    has = np.array([np.bincount(lists[word], minlength=words + shared) for word in ids]).T
    x = loads[:, None] * values
    feedback = 0.3 * (has @ loads)[:, None] ** 2 / loads.sum() * (has.sum(1, keepdims=True) > 2)
    factors = 2 / np.maximum(2, has @ np.minimum(1, x / (1 + x / 2)) + feedback)
    taken = factors[words:, -1] * ~frozen[words:]
    common = commonness(lists)[words:]
    lacking = np.maximum(0, (1 - common) * (1 - 2 * taken) @ has[words:])
    factors[ids] = (1 + common @ has[words:] + lacking)[:, None]
    expected = before + ((has @ changes @ directions) * factors) @ directions.T * ~frozen[:, None]
    np.testing.assert_allclose(table.rows[:, :dim], expected, atol=1e-4)
    assert factors[words:].min() < 0.3 and factors[:words].min() == 1 < factors[:words].max()

    touched = Composer(features_of(lists), words, words + shared, Threads(1)).rows_of(
        Touched(ids, loads)
    )
    assert touched.ids.tolist() == np.flatnonzero(has.any(axis=1)).tolist()
    np.testing.assert_allclose(touched.loads, (has @ loads)[touched.ids], rtol=1e-5)


@pytest.mark.parametrize("dim", [1, 3, 40])
def test_the_stiffest_directions_are_the_top_eigenvectors(dim):
    drawn = np.random.default_rng(0).normal(size=(256, dim)) * 0.6 ** np.arange(dim)[::-1]
    found = stiffest(model := make_model(9, dim), drawn, None)
    found = stiffest(model, drawn, found)
    values, directions = np.linalg.eigh(drawn.T @ drawn / 256)
    np.testing.assert_allclose(found.values, 0.25 * values[::-1][:8], rtol=0.05)
    assert abs(found.directions[:, 0] @ directions[:, -1]) > 0.999
