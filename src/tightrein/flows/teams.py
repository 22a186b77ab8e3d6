"""A team: agents that hand one conversation to each other."""

import re
from itertools import pairwise
from typing import Any

from ..agent.agent import Agent
from ..errors import ConfigError, HandOff
from ..gate.budget import Budget
from ..gate.run import Run, ToolStep
from ..journal.store import Location
from ..tools.declare import Tool, tool
from ..tools.identity import checksum
from .parallel import check_count
from .steps import frame_for, step
from .workflow import Workflow, this_call

_HANDED = "[{giver} handed this conversation to you, {receiver}: {note}]\nAnswer the user yourself. They said:\n{said}"


def hand_to(agent: Agent[Any] | str, description: str = "") -> Tool[..., str]:
    """A tool that hands the conversation to another agent of the `team`. Give a name for one that is made later."""
    if not (isinstance(agent, Agent | str) and agent):
        raise ConfigError(f"hand_to() takes an agent or its name, not {agent!r:.80}.")
    name, about = (agent, description) if isinstance(agent, str) else (agent.name, description or agent.description)

    def hand(note: str) -> str:
        return f"Handed to {name}. {note}".strip()

    vars(hand)["receiver"] = name
    plain = name if re.fullmatch(r"[A-Za-z0-9_-]{1,56}", name) else checksum("hand_to", name)[:8]  # providers' rule
    about = f"Hand the conversation to {name}, who then answers the user. Say why in the note. {about}".strip()
    return tool(hand, effect="read", ends="handed_off", name=f"hand_to_{plain}", description=about)


def team(
    *agents: Agent[Any],
    name: str = "team",
    description: str = "",
    max_hand_overs: int = 4,
    budget: Budget | None = None,
    journal: Location = None,
) -> Workflow[str, str]:
    """A workflow in which the first agent takes the message, and any may pass it on with a `hand_to` tool.

    In a session, the agent that had the conversation last takes the next turn. A message that goes round in a circle,
    or is handed over more than `max_hand_overs` times, ends the run as `handed_off`.
    """
    check_count("team(max_hand_overs=)", max_hand_overs, 0)
    if not agents or not all(isinstance(each, Agent) for each in agents):
        raise ConfigError("team() takes agents, each as an argument of its own.")
    members = {each.name: each for each in agents}
    if len(members) < len(agents):
        raise ConfigError(f"Two agents of {name!r} have the same name. Give each its own: Agent(..., name=...).")
    ways = {(agent.name, tool(each).name): to for agent in agents for each in agent.tools if (to := _receiver(each))}
    for (giver, _), receiver in ways.items():
        if receiver == giver or receiver not in members:
            others = ", ".join(each for each in members if each != giver) or "none"
            raise ConfigError(f"{giver!r} hands to {receiver!r}, but the other agents of {name!r} are: {others}.")

    async def converse(message: str) -> str:
        call = this_call()
        # A child cannot be a turn of its parent's session, so the members share one that is derived from it.
        session = f"team-{checksum(name, call.session or call.key)}"
        agent = members.get(await step(_holder, session) if call.session else "", agents[0])
        path, said = [agent.name], message
        while True:
            run = await agent.arun(said, session=session)
            handed = handing_off(run)
            # A hand-off to a person in the same reply outranks one to an agent.
            if not handed or any((agent.name, each.tool) not in ways for each in handed):
                run.output  # noqa: B018  (raises unless it is done, which ends this run in the same way)
                return run.text
            receiver = ways[agent.name, handed[0].tool]
            again = (agent.name, receiver) in pairwise(path)
            path.append(receiver)
            if again or len(path) > max_hand_overs + 1:
                why = "went round in a circle" if again else f"passed max_hand_overs={max_hand_overs}"
                raise HandOff(f"No agent answered: the message {why} ({' -> '.join(path)}).")
            # The message is in it again for the receiver's input guards, rules and memory, which see nothing else.
            said = _HANDED.format(giver=agent.name, receiver=receiver, note=handed[0].arguments["note"], said=message)
            agent = members[receiver]

    return Workflow(converse, name=name, description=description, budget=budget, journal=journal)


def handing_off(run: Run[Any]) -> list[ToolStep]:
    """The calls that ended the run as `handed_off`."""
    states = run._record.calls.values() if run.status == "handed_off" else ()
    ended = [run.call(each.step) for each in states if each.result and each.result.ends == "handed_off"]
    # An output guard may have handed the run to a person after them, with a reason of its own.
    return ended if any(run.reason == (each.result or "no reason given") for each in ended) else []


def _receiver(function: object) -> str:
    return str(getattr(getattr(function, "function", None), "receiver", ""))


@tool(effect="read", name="holder")
async def _holder(session: str) -> str:
    """The agent that took the session's last turn."""
    gate = frame_for("team()").gate
    row = gate.row._replace(session=session, turn=2**31 - 1)
    turns = await gate.store.commits.submit(lambda db: gate.store.turns_before(db, row))
    return turns[-1].agent if turns else ""
