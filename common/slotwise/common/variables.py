"""Kinds of environment variable that both submitters and bots pick out."""

# These choose programs and language. docs/tasks.md lists them.
CHOOSING = (
    *("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "PERL5LIB"),
    *("JAVA_HOME", "CLASSPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH"),
    *("PKG_CONFIG_PATH", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE"),
    *("LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
)

# These belong to one login, and are wrong or unsafe anywhere else.
OF_A_LOGIN = frozenset(
    {
        *("MAIL", "PWD", "OLDPWD", "SHLVL", "_", "GPG_TTY", "STY", "TMUX", "TMUX_PANE"),
        *("SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
        *("KRB5CCNAME", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "XDG_SEAT", "XDG_VTNR"),
        "WAYLAND_DISPLAY",
    }
)
