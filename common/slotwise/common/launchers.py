"""The variables through which a bot tells MPI's and PyTorch's launchers of a task's hosts.

Each setting of Open MPI has one name in version 4, and another in the launcher of version 5.
"""

import re

ADDRESS = re.compile(r"[A-Za-z0-9_:][A-Za-z0-9_.:%-]{0,252}")
"""A host's name or IP address, as it may stand in a hostfile."""

HOSTFILE_VARIABLES = (
    "SLOTWISE_HOSTFILE",
    "HYDRA_HOST_FILE",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
)
RSH_VARIABLES = (
    "SLOTWISE_RSH",
    "HYDRA_LAUNCHER_EXEC",
    "OMPI_MCA_plm_rsh_agent",
    "PRTE_MCA_plm_ssh_agent",
)
RSH_SETTINGS = {
    "HYDRA_LAUNCHER": "rsh",
    # MPICH would give every rank this host's TMPDIR and GPUs. The stand-in passes on the rest.
    "HYDRA_ENV": "none",
    # Another host's daemon would look for the stand-in for ssh at this host's path.
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
}
SHARED_HOST_SETTINGS = {
    # Open MPI would give a host that is listed once a rank for each of its cores.
    "OMPI_MCA_orte_set_default_slots": "1",
    "PRTE_MCA_prte_set_default_slots": "1",
    # It would bind the ranks of every task on a host to the same first cores.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
HYDRA_OPTIONS_FILE = ".slotwise-hydra"
SCRATCH_VARIABLE = "SLOTWISE_SCRATCH_DIR"
OF_ONE_ATTEMPT = frozenset(
    {
        *(*HOSTFILE_VARIABLES, *RSH_VARIABLES, *RSH_SETTINGS, "HYDRA_CONFIG_FILE"),
        *("MASTER_ADDR", "MASTER_PORT", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
        *("PET_NNODES", "PET_NODE_RANK", "GLOO_SOCKET_IFNAME"),
    }
)
"""What must not pass from a task to one that it submits."""


def scratch_variables(scratch_dir: str, tmp_dir: str) -> dict[str, str]:
    """Returns the variables of a gang's member whose directory has another path on each host."""
    return {SCRATCH_VARIABLE: scratch_dir, "HYDRA_CONFIG_FILE": f"{tmp_dir}/{HYDRA_OPTIONS_FILE}"}
