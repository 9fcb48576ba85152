import pytest
from hypothesis import given
from hypothesis import strategies as st

from thyroscope.cohorts.identity import normalize_patient_id

FULL_WIDTH = str.maketrans({code: code + 0xFEE0 for code in range(0x21, 0x7F)})


@pytest.mark.parametrize(
    "spellings",
    [
        ["P-02", "P02", "p_02", "P 02", "P  02", "p2", " P02 ", "P02".translate(FULL_WIDTH)],
        ["11", "11.0", "11,0", "011", "11".translate(FULL_WIDTH)],
        ["Kim Min-su", "KIM MINSU"],
        ["24-0031", "24/31"],
    ],
)
def test_spellings_of_one_id_have_one_key(spellings):
    assert len(set(map(normalize_patient_id, spellings))) == 1


def test_distinct_ids_have_distinct_keys():
    patient_ids = [
        "1-12",
        "11-2",
        "112",
        "11.5",
        "110",
        "11",
        "0",
        "P11",
        "11P",
        "김민수",
        "김민지",
        "कमल",
        "कोमल",
        "?",
        "-",
    ]
    assert len(set(map(normalize_patient_id, patient_ids))) == len(patient_ids)


def test_join_digit_groups_ignores_separators_between_digits():
    keys = {normalize_patient_id(text, join_digit_groups=True) for text in ("123-045", "123045", "123 045", "123045.0")}
    assert keys == {"123045"}


@given(st.from_regex(r"[A-Z]{0,3}", fullmatch=True), st.integers(0, 10**9), st.sampled_from(["", " ", "-", "_", "-00"]))
def test_key_is_the_lowercase_prefix_and_the_number(prefix, number, separator):
    assert normalize_patient_id(f"{prefix}{separator}{number}".translate(FULL_WIDTH)) == f"{prefix.lower()}{number}"
