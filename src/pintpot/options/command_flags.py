"""pintpot's own flags: those of the declared options, and those that only a command reads.

Parsing, help, import, export and the manual all read these rows. After a change, run
tools/flags_page.py.
"""

from dataclasses import replace
from typing import get_args

from pintpot.options import values as v
from pintpot.options.declared import FIELDS
from pintpot.options.flag import Flag, Group

# fmt: off
_OF_SERVER = (
    Flag("server", "--host", v.text, "ADDRESS",
         "where to listen (default: 127.0.0.1, which only this machine can reach)", key="host"),
    Flag("server", "--port", v.whole, "PORT",
         "the port to listen on (default: 8080; 0: any free one)", key="port"),
    Flag("server", "--api-key", v.required, "KEY...",
         "clients must send one of these keys", "LLAMA_API_KEY", key="api_key"),
    Flag("server", "--api-key-file", v.required, "FILE",
         "API keys, one on each line", key="api_key_file"),
    Flag("server", "--ssl-cert-file --ssl-certfile", v.required, "FILE",
         "serve HTTPS, with this PEM certificate", key="ssl_cert_file"),
    Flag("server", "--ssl-key-file --ssl-keyfile", v.required, "FILE",
         "the private key, unless it is in the certificate's file", key="ssl_key_file"),
    Flag("server", "--allowed-hosts", v.text, "NAME,NAME",
         "further host names that clients may use for this server (*: any)", key="allowed_hosts"),
    Flag("server", "--cors-origins", v.text, "URL,URL",
         "origins whose web pages may call this server (*: any)", key="cors_origins"),
    Flag("server", "--no-webui --no-ui", v.negated, None, "turn off the web page", key="webui"),
    Flag("server", "--sleep-idle-seconds", v.at_least(-1), "N",
         "unload the model after N idle seconds, until the next request (default, or -1: never)",
         auto=(-1,), key="sleep_idle_seconds"),
    Flag("server", "-v --verbose --log-verbose", v.switch, None,
         "also log each HTTP request, with its status and its time", key="verbose"),
)

_OF_COMMANDS = (
    Flag("model", "--config", v.required, "FILE",
         "a TOML settings file; flags and variables override it", "PINTPOT_CONFIG", key="config"),

    Flag("prompt", "-p --prompt", str, "TEXT",
         "the prompt, added after any file or piped input (with no input, a chat starts)",
         key="prompt"),
    Flag("prompt", "-f --file", v.required, "FILE", "a text file to put before the prompt",
         key="file"),
    Flag("prompt", "-sys --system-prompt", str, "TEXT", "the system message", key="system_prompt"),
    Flag("prompt", "-sysf --system-prompt-file", v.required, "FILE",
         "a file with the system message", key="system_prompt_file"),

    Flag("placement", "-cmoe --cpu-moe", v.switch, None, "keep every expert in RAM", key="cpu_moe"),
    Flag("chat", "-n --n-predict --predict", v.at_least(-2), "N",
         "the most tokens in an answer, reasoning included (default, or -1: no limit)",
         auto=(-1, -2), key="n_predict"),

    Flag("sampling", "--temp --temperature", v.number, "X",
         "sampling temperature (0: greedy)", key="temperature"),
    Flag("sampling", "--top-k", v.whole, "N", "keep the N likeliest tokens (0: all)", key="top_k"),
    Flag("sampling", "--top-p", v.number, "X",
         "keep the likeliest tokens whose probabilities add up to X (1: all)", key="top_p"),
    Flag("sampling", "--min-p", v.number, "X",
         "keep tokens at least X times as likely as the best (0: all)", key="min_p"),
    Flag("sampling", "--presence-penalty", v.number, "X",
         "subtract X once from the logit of each recent token (0: off)", key="presence_penalty"),
    Flag("sampling", "--frequency-penalty", v.number, "X",
         "subtract X from a token's logit for each recent use (0: off)", key="frequency_penalty"),
    Flag("sampling", "--repeat-penalty", v.number, "X",
         "scale down the logit of each recent token (1: off)", key="repeat_penalty"),
    Flag("sampling", "--repeat-last-n", v.whole, "N",
         "how many tokens count as recent (default: 64; -1: all)", key="repeat_last_n"),
    Flag("sampling", "-l --logit-bias", v.token_bias, "ID+X",
         "add X to a token's logit; ID-inf bans it", key="logit_bias"),
    Flag("sampling", "-s --seed", v.whole, "N",
         "the random seed, for repeatable sampling (default, or -1: random)", key="seed"),
)
# fmt: on

_OF_OPTIONS = [replace(x, key=key) for key, each in FIELDS.items() for x in each.metadata["flags"]]

OWN = tuple(
    sorted((*_OF_SERVER, *_OF_OPTIONS, *_OF_COMMANDS), key=lambda x: get_args(Group).index(x.group))
)
SERVE_GROUPS: tuple[Group, ...] = tuple(group for group in get_args(Group) if group != "prompt")
