import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight import hostlist


@pytest.mark.parametrize(
    ("folded", "names"),
    [
        ("gpu[01-03,07]", "gpu01 gpu02 gpu03 gpu07"),
        ("n[098-100]", "n098 n099 n100"),
        ("login,node[9-10]", "login node9 node10"),
        ("node2", "node2"),
        ("r1n[1-2],r2n1", "r1n1 r1n2 r2n1"),
    ],
)
def test_both_directions(folded, names):
    assert hostlist.expand(folded) == names.split()
    assert hostlist.fold(reversed(names.split())) == folded


def test_several_ranges_in_one_name():
    assert hostlist.expand("r[1-2]n[1,3]-ib") == ["r1n1-ib", "r1n3-ib", "r2n1-ib", "r2n3-ib"]


@pytest.mark.parametrize(
    "text", ["", "a[", "a]", "a[]", "a[3-1]", "a[x]", "a,,b", "a[1-99999999999]", "a[1-9999][1-9999]"]
)
def test_a_malformed_list_is_refused(text):
    with pytest.raises(ValueError, match="host"):
        hostlist.expand(text)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.from_regex(r"[ab][a0-2-]{0,2}[0-9]{0,3}", fullmatch=True), min_size=1))
def test_folding_loses_nothing(names):
    assert sorted(hostlist.expand(hostlist.fold(names))) == sorted(names)
