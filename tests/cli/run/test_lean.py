import json
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from gpuledger.cli.run import lean

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(VALUES)
def test_json_is_read_and_written_as_the_standard_library_does(value):
    assert json.loads(lean.dumps(value)) == value
    assert lean.loads(json.dumps(value, ensure_ascii=False).encode()) == value


def test_a_reply_that_is_cut_short_is_a_value_error_even_before_json_is_imported():
    code = """if True:
        import sys
        from gpuledger.cli.run.lean import loads, suppress
        whole = '{"a": ["é", 1.5, null]}'.encode()
        for end in range(len(whole)):
            with suppress(ValueError):
                sys.exit(f"it read {loads(whole[:end])}")
        print(loads(whole)["a"][1])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.5\n"
