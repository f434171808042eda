import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuledger.api.errors import Invalid
from gpuledger.api.forms import resource_text
from gpuledger.core.model.resources import Resource
from harness.alibaba import DATA


def outcome(case):
    """In the form of the published cases."""
    if case["kind"] == "attributes":
        return [
            {"name": name, **typed(value)}
            for name, value in resource_text.parse_attributes(case["in"]).items()
        ]
    found = [r for r in resource_text.parse_resources(case["in"]) if r.size]
    if case["kind"] == "task_gpus":
        return resource_text.whole_gpus(*found)
    values = [{"milli": r.milli, "ranges": r.ranges, "set": r.items} for r in found]
    roles = {"*": case.get("default_role", "*")}  # a flag of Mesos's, which we do not have
    return [
        {"name": r.name, "role": roles.get(r.role, r.role), **{k: v for k, v in value.items() if v}}
        for r, value in zip(found, values, strict=True)
    ]


def typed(value):
    if not isinstance(value, str):
        return {"milli": round(value * 1000)}
    return (
        {"ranges": resource_text.from_wire({"x": value})[0].ranges}
        if value[0] == "["
        else {"text": value}
    )


@pytest.mark.needs("shared")
def test_mesoss_cases_pass():
    def ordered(entries):
        return sorted(json.dumps(entry, sort_keys=True) for entry in entries)

    cases = list(map(json.loads, (DATA / "resource-cases.jsonl").read_text().splitlines()))
    assert len(cases) > 30
    for case in cases:
        if "error" in case:
            with pytest.raises(Invalid):
                outcome(case)
        else:
            assert ordered(outcome(case)) == ordered(case["out"]), case


def test_json_and_text_say_the_same():
    entries = [
        {"name": "cpus", "type": "SCALAR", "scalar": {"value": 0.1}},
        {"name": "cpus", "type": "SCALAR", "scalar": {"value": 0.2}},
        {
            "name": "ports",
            "type": "RANGES",
            "role": "web",
            "ranges": {"range": [{"begin": 1, "end": 9}]},
        },
        {
            "name": "ssd",
            "type": "SET",
            "set": {"item": ["a", "b"]},
            "reservations": [{"role": "ml"}],
        },
    ]
    from_text = resource_text.parse_resources(" cpus : 0.3 ; ports(web):[1-4, 5-9];ssd(ml):{a, b}")
    assert resource_text.parse_resources(json.dumps(entries)) == from_text
    assert from_text[0] == Resource("cpus", milli=300)


@pytest.mark.parametrize("amount", ["0.0004", "1e-9", "1e-400"])
def test_an_amount_too_small_to_count_is_refused(amount):
    as_json = f'[{{"name": "cpus", "type": "SCALAR", "scalar": {{"value": {amount}}}}}]'
    for text in (f"cpus:{amount}", as_json):
        with pytest.raises(Invalid, match=r"cpus .* too small to count"):
            resource_text.parse_resources(text)
    with pytest.raises(Invalid, match="too small to count"):
        resource_text.from_wire({"cpus": amount})
    assert [r.milli for r in resource_text.parse_resources("a:0.000;b:0.0005;c:1.0004")] == [
        0,
        1,
        1000,
    ]


def test_attributes_keep_inner_spaces_and_version_like_text():
    text = "cuda:12.10;driver:535.104.05;os:Ubuntu 22.04 LTS;zip:01234;v:1.0;level:2.5"
    found = resource_text.parse_attributes(text)
    assert resource_text.to_text(found) == text
    assert (found["cuda"], found["level"]) == ("12.10", 2.5)


@given(st.lists(st.sampled_from([*"a1:;()[]{},-. e", "9" * 30, '"', "1e999", "٣"]), max_size=14))
def test_any_text_parses_and_prints_back_the_same_or_is_refused(parts):
    try:
        found = resource_text.parse_resources("".join(parts))
    except Invalid:
        return
    assert resource_text.from_wire(resource_text.to_wire(found)) == found
