import gc

from offload.base.collector import making_lasting_objects


def test_what_a_program_has_frozen_stays_frozen():
    with making_lasting_objects():  # conftest.py has frozen the imports
        assert not gc.isenabled()
    assert gc.isenabled()
    assert gc.get_freeze_count()
