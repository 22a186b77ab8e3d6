"""The `tightrein` command in a process of its own, through pipes or at a terminal."""

import os
import select
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "tightrein"]


def cli(*words, input=""):
    return subprocess.run([*COMMAND, *words], input=input, capture_output=True, text=True, timeout=60)


def ledger():
    return Path("ledger").read_text().split() if Path("ledger").exists() else []


def at_a_terminal(words, dialogue):
    """Runs the command on a pseudo-terminal, typing each answer once its prompt shows."""
    ours, theirs = os.openpty()
    process = subprocess.Popen([*COMMAND, *words], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen, seen, dialogue = b"", 0, list(dialogue)
    try:
        while select.select([ours], [], [], 30)[0] and (data := os.read(ours, 4096)):
            screen += data
            if dialogue and dialogue[0][0].encode() in screen[seen:]:
                seen = len(screen)
                os.write(ours, dialogue.pop(0)[1].encode())
    except OSError:
        pass  # the other side has closed
    finally:
        os.close(ours)
    return process.wait(30), screen.decode()
