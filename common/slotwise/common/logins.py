"""The variables that belong to one login, and are wrong or unsafe anywhere else."""

OF_A_LOGIN = frozenset(
    {
        *("MAIL", "PWD", "OLDPWD", "SHLVL", "_", "GPG_TTY", "STY", "TMUX", "TMUX_PANE"),
        *("SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
        *("KRB5CCNAME", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "XDG_SEAT", "XDG_VTNR"),
        "WAYLAND_DISPLAY",
    }
)
