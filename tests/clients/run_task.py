"""The part that runs in the namespace: a server, and one client that plays a scene against it.

    python -m tests.clients.run_task CLIENT FOLDER [--scene SCENE] [--key KEY] [--qwen SHARED]
        [--launch]

It leaves what happened in FOLDER/result.json.
"""

import argparse
import json
import os
import shlex
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx

from pintpot.server.http.access import Access
from pintpot.server.page.clients import KEY_VARIABLE
from tests.clients.agents import AGENTS, OWN_SETTINGS, TASK, Agent
from tests.clients.namespace import start_loopback
from tests.clients.scenes import SCENES
from tests.support.command import command as pintpot_command
from tests.support.model_files.vocabulary import qwen_vocabulary
from tests.support.scripted import scripted_runtime, serving


def run_client(
    agent: Agent, command: str, settings: str, folder: Path, key: str | None, task: str = TASK
) -> dict[str, object]:
    home = folder / "home"
    (home / agent.settings_file).parent.mkdir(parents=True)
    (home / agent.settings_file).write_text(settings)
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    client = subprocess.run(
        ["sh", "-c", command, "sh", task],
        cwd=folder / "project",
        env=environment | agent.quiet | ({KEY_VARIABLE: key} if key else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return {"status": client.returncode, "stdout": client.stdout, "stderr": client.stderr}


def launched(agent: Agent, command: str, url: str, folder: Path, key: str | None) -> dict:
    """By `pintpot launch`, for a user whose own settings name another server."""
    file, own = OWN_SETTINGS[agent.program]
    launch = shlex.join(pintpot_command("launch", agent.program, "--url", url, "--"))
    command = f"{launch} {command.partition(f'{agent.program} ')[2]}"
    result = run_client(replace(agent, settings_file=file), command, own, folder, key)
    return result | {"settings_kept": (folder / "home" / file).read_text() == own}


def main(
    client: str, folder: Path, scene: str, key: str | None, qwen: Path | None, launch: bool
) -> None:
    start_loopback()
    agent, model = AGENTS[client], {}
    played = SCENES[scene](agent, folder / "project" / "greet.py")
    if qwen:
        template = (qwen / "data" / "qwen3.6" / "chat_template.jinja").read_text()
        model = {"template": template, "vocabulary": qwen_vocabulary(qwen)}
    runtime, backend = scripted_runtime(context=262_144, **model)
    backend.respond(played.reply)
    headers = {"x-api-key": key} if key else {}
    with (
        closing(runtime),
        serving(runtime, played.keep_alive_seconds, access=Access([key] if key else [])) as url,
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http,
    ):
        offered = http.post("/page/clients", json={"address": url}).json()
        (settings,) = (setup["text"] for setup in offered if setup["client"] == client)
        if launch:
            result = launched(agent, played.command, url, folder, key)
        else:
            result = run_client(agent, played.command, settings, folder, key)
        result |= {"prompts": list(backend.prompts), "metrics": http.get("/metrics").text}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("client", choices=AGENTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scene", choices=SCENES, default="edit")
    parser.add_argument("--key")
    parser.add_argument("--qwen", type=Path)
    parser.add_argument("--launch", action="store_true")
    main(**vars(parser.parse_args()))
