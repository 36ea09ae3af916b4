from contract.conftest import (  # noqa: F401
    _classes_travel_by_value,
    _patient_timeouts,
    faults,
    gate,
    journal,
    new_procs,
)
