"""The compose file's services and the bot's pod, as containers of the Dockerfile's image."""

import shutil

from ruamel.yaml import YAML

from tests.support.shell import REPOSITORY


def start_pod(compose, name):
    """Does for the bot's pod what a kubelet would, except for its resource limits."""
    engine = compose.engine
    *_, stateful_set = YAML(typ="safe").load_all(
        (REPOSITORY / "deploy/kubernetes/bot.yaml").read_text()
    )
    pod = stateful_set["spec"]["template"]["spec"]
    [container] = pod["containers"]
    secrets = {"bot-token": compose.secrets["BOT_TOKEN"]}
    env = {
        one["name"]: one.get("value") or secrets[one["valueFrom"]["secretKeyRef"]["key"]]
        for one in container["env"]
    }
    for volume in pod["volumes"]:
        (folder := engine.folder / volume["name"]).mkdir()
        folder.chmod(0o777 if "emptyDir" in volume else 0o1777)
        if "secret" in volume:
            shutil.copy(f"{compose.volume('trust')}/ca.pem", folder)
    security = dict(container["securityContext"])
    options = [f"--user={security.pop('runAsUser')}"]
    assert security == {"allowPrivilegeEscalation": False}
    options.append("--security-opt=no-new-privileges")
    for mount in container["volumeMounts"]:
        access = "ro" if mount.get("readOnly") else "rw"
        options.append(f"--volume={engine.folder / mount['name']}:{mount['mountPath']}:{access}")
    engine.add_host(name)
    engine.start(name, container["image"], container["args"], env, options)
    return container


def test_the_compose_files_bot_keeps_users_apart_and_stops_cleanly(compose, tokens):
    engine = compose.engine
    assert compose.run_users("bot", *tokens) == "kept apart\n", engine.log("bot")
    assert engine.podman("exec", "api", "id", "-u").stdout == "10001\n"
    engine.podman("stop", "--time=120", "bot")
    assert engine.exit_code("bot") == 0, engine.log("bot")


def test_the_bots_pod_keeps_users_apart_and_drains(compose, tokens):
    engine = compose.engine
    container = start_pod(compose, "bot-0")
    assert compose.run_users("bot-0", *tokens) == "kept apart\n", engine.log("bot-0")
    engine.podman(
        "exec", "bot-0", *container["lifecycle"]["preStop"]["exec"]["command"], check=False
    )
    assert engine.exit_code("bot-0") == 0, engine.log("bot-0")
