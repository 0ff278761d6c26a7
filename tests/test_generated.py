"""A quick part of the generated verdict study."""

import pytest
from generated.trials import ARITHMETICS, MUST_BE_CAUGHT, trials

ALWAYS_CAUGHT = {"fp32": MUST_BE_CAUGHT, "fp16": 0.1, "bf16": 1.0, "int8": 1.0}


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_no_rewrite_fails_and_no_large_mutation_passes(arithmetic):
    found = [trial for seed in range(2000, 2008) for trial in trials(seed, arithmetic, ports=1)]
    large_faults = [trial for trial in found if trial.effect >= ALWAYS_CAUGHT[arithmetic]]
    right = [trial for trial in found if not trial.effect]
    assert len(right) == 8 and large_faults
    assert [trial for trial in right if not (trial.as_graph.passed and trial.as_callable.passed)] == []
    assert [trial for trial in large_faults if {trial.as_graph.status, trial.as_callable.status} != {"fail"}] == []
