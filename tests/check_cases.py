"""The default check's cases, for the tests that run only some of them."""

from linattn.check.cases import CASES


def cases_by_size(ops=(), more=()):
    """Pairs of a case and its inputs, the smallest first. With `ops`, only the cases of those."""
    cases = [
        (case, case.inputs()) for case in (*CASES, *more) if not case.full and (case.op in ops or not ops)
    ]
    return sorted(cases, key=lambda pair: sum(x.size for x in pair[1].values()))
