"""LSF's bsub, bjobs and bkill, for scripts that were written for them."""

from slotwise.compat.front_end import FrontEnd

LSF = FrontEnd(
    scheduler="LSF",
    programs={
        "bsub": "Submit with LSF's options.",
        "bjobs": "List jobs as LSF does.",
        "bkill": "Cancel jobs as LSF does.",
    },
    failure_code=255,
)
