"""What a file may hold. `source` validates by these definitions, and editors are given the same ones."""

import json
from typing import Any

Schema = dict[str, Any]


def _of(kind: str | list[str], about: str = "", **more: Any) -> Schema:
    return {**({"description": about} if about else {}), "type": kind, **more}


def _text(about: str = "", **more: Any) -> Schema:
    return _of("string", about, **more)


def _written(about: str = "") -> Schema:
    """Read as the text that was written, though an editor may take it for a number."""
    return _of(["string", "number", "boolean"], about)


def _list(about: str, items: Schema, least: int = 1, **more: Any) -> Schema:
    return _of("array", about, items=items, minItems=least, **more)


def _keys(about: str, required: str = "", /, **keys: Schema) -> Schema:
    """Among alternatives, the first required key tells which is meant."""
    return _of("object", about, properties=keys, required=required.split(), additionalProperties=False)


def _map(about: str, values: Schema, **more: Any) -> Schema:
    return _of("object", about, additionalProperties=values, **more)


def _named(about: str, values: Schema) -> Schema:
    return _map(about, values, propertyNames={"pattern": "^[A-Za-z][A-Za-z0-9_]{0,63}$"})


def _either(about: str, *options: Schema) -> Schema:
    return {"description": about, "anyOf": [each for option in options for each in option.get("anyOf", [option])]}


def _ref(name: str, about: str) -> Schema:
    return {"description": about, "$ref": f"#/$defs/{name}"}


_TYPE = _text("The kind of value.", enum=["text", "number", "integer", "boolean"])
_CHOICES = _list("The only texts that it can be.", _written(), 2)
_FIELD = _either(
    "A type, a list of choices, or the details.",
    _TYPE,
    _CHOICES,
    _keys(
        "A value in detail. Its type is text unless it says.",
        type=_TYPE,
        description=_text("What the model is told about it."),
        choices=_CHOICES,
        pattern=_text("A regular expression that the whole text must match."),
        minimum=_of("number", "The least that it can be."),
        maximum=_of("number", "The most that it can be."),
        list=_of("boolean", "It is a list of such values."),
        optional=_of("boolean", "It can be left out."),
        default={"description": "Its value when it is left out."},
    ),
)
_FIELDS = _map("Values by name.", _ref("field", "A value."))
_COMPARISONS = {
    "when": _text("What is compared: a parameter, or in a graph input, a node or node.field."),
    "is": _either("It is this, or one of these.", _written(), _list("", _written())),
    "is_not": _either("It is not this, or none of these.", _written(), _list("", _written())),
    "above": _of("number", "It is more than this."),
    "at_least": _of("number", "It is this or more."),
    "below": _of("number", "It is less than this."),
    "at_most": _of("number", "It is this or less."),
}
_CONDITION = _keys("Asks when all of its comparisons hold, or one cannot be made.", "when", **_COMPARISONS)
_EFFECT = _text("A read changes nothing. An idempotent call is safe to repeat.", enum=["read", "idempotent", "write"])
_LIFETIME = ["number", "string"]
_TOOL = {
    "description": _text("What the model is told that the tool does."),
    "effect": _EFFECT,
    "approve": _either(
        "When a person must approve a call. By default always for a write, and for any method but GET.",
        _text(enum=["always", "never"]),
        _CONDITION,
        _list("Asks when any of these does.", _CONDITION),
    ),
    "timeout": _of("number", "Seconds for one try. The default is 60."),
    "cache": _of(_LIFETIME, "How long a read's result is reused, such as 24h."),
    "keep": _list("The fields of a JSON result that the model is shown.", _text()),
    "repeat": _of("boolean", "Lets identical calls run again: for polling and paging."),
    "ends": _text("A success ends the run, with its result as the text.", enum=["done", "handed_off"]),
}
_HTTP = _keys(
    "A request. {name} is a parameter, and ${NAME} an environment variable.",
    "url",
    url=_text("The address. A parameter can be in its path or query."),
    method=_text("The default is GET, which is a read.", enum=["GET", "POST", "PUT", "PATCH", "DELETE"]),
    parameters=_FIELDS | {"description": "What the model gives. One not placed goes in the query, or the body."},
    query=_map("Added to the address.", _written()),
    headers=_map("Sent with the request.", _written()),
    body=_either("Sent as JSON.", _map("", {}), _list("", {}, 0)),
    form=_map("Sent as a web form, in place of a body.", _written()),
    key_header=_text("The header that carries an idempotent call's key. The default is Idempotency-Key."),
    **_TOOL,
)
_MCP = {
    "tools": _either(
        "The only tools that are taken from it. Each is a write that needs approval, unless it says.",
        _list("", _text()),
        _map("", _keys("The rules around one tool.", **_TOOL)),
    ),
    "prefix": _text("Goes before each tool's name."),
    "trust_hints": _of("boolean", "Takes the server's word that a tool only reads."),
    "timeout": _of("number", "Seconds for one call, and for connecting."),
}
_SERVER = _either(
    "An MCP server.",
    _keys(
        "One that is started in this file's folder.",
        "command tools",
        command=_text("The program."),
        args=_list("Its arguments.", _written(), 0),
        env=_map("Its environment. ${NAME} is a variable of yours.", _written()),
        **_MCP,
    ),
    _keys(
        "One that is reached over HTTP.",
        "url tools",
        url=_text("Its address."),
        headers=_map("Sent with each request. ${NAME} is an environment variable.", _written()),
        **_MCP,
    ),
)
_PATHS = _either("Files or folders, from this file's folder.", _text(), _list("", _text()))
_KNOWLEDGE = _keys(
    "Documents in detail.",
    "path",
    path=_PATHS,
    description=_text("Tells the model what they are about."),
    floor=_of("number", "From 0 to 1. Raise it for fewer weak matches. The default is 0.24."),
    embeddings=_ref("model", "A model with which to search by meaning too."),
)
_A_MODEL = _ref("model", "A model or a route.")
_WHEN = {
    "keywords": _list("It matches if the input has one of these words.", _written()),
    "pattern": _text("It matches by this regular expression, whose named groups are a tool's arguments."),
}
_RULE = _either(
    "A rule. The first that matches wins.",
    _keys("Answers with no model.", "answer", answer=_written("The answer."), **_WHEN),
    _keys("Answers with a tool's result.", "tool", tool=_text("The tool's name."), **_WHEN),
    _keys("Gives the run to a model.", "model", model=_A_MODEL, **_WHEN),
)
_WAIT = _of(_LIFETIME, "The longest wait for a turn, after which the run fails. The default is 10m.")
_STARTS = _keys("How fast new runs may start.", "starts", starts=_text("Such as 10/s."), wait=_WAIT)
_MODEL = _either(
    "A model or a route.",
    _text("provider:name, or a name under models."),
    _keys(
        "A model in detail.",
        "name",
        name=_text("provider:name, or the name that the server at base_url knows."),
        base_url=_text("The address of a compatible server."),
        api_key=_text("Write ${NAME}, for an environment variable."),
        api=_text("The wire format.", enum=["chat", "responses", "messages"]),
        tool_mode=_text("text is for a model without tool calling.", enum=["native", "text"]),
        price=_keys(
            "For a million tokens, such as 0.3 or ¥2.",
            "input output",
            **{kind: _written(f"For {kind} tokens.") for kind in ("input", "output", "cached", "cache_write")},
        ),
        window=_of("integer", "The context window, in tokens."),
        max_tokens=_of("integer", "The most that one reply can be."),
        temperature=_of("number", "How much its replies vary."),
        timeout=_of("number", "Seconds for one request."),
        retries=_of("integer", "How often a failed request is sent again."),
        rate=_keys(
            "The provider's limits. Without them, its pace is learnt from 429s.",
            requests=_text("Such as 600/min."),
            tokens=_text("Read and written, such as 1000000/min."),
            wait=_WAIT,
        ),
    ),
    _keys("Rules before a model.", "rules otherwise", rules=_list("In order.", _RULE), otherwise=_A_MODEL),
    _keys(
        "A model for each role.",
        "tiers",
        tiers=_keys(
            "A role left out falls to act.", "act", **dict.fromkeys(["act", "plan", "summarise", "classify"], _A_MODEL)
        ),
    ),
    _keys(
        "Goes on to a dearer model when the work fails.",
        "cascade",
        cascade=_list("The cheapest first.", _A_MODEL, 2),
        check=_text("A regular expression that must be found in the answer of any model but the last."),
    ),
    _keys("Goes on to another provider in an outage.", "fallback", fallback=_list("In order.", _A_MODEL, 2)),
    _keys(
        "Changes model as the budget runs low.",
        "step_down",
        step_down=_list("The usual model, then the cheaper.", _A_MODEL, 2, maxItems=2),
        below=_of("number", "The share of the budget that is left by then. The default is 0.3."),
    ),
    _keys(
        "Tries once more, on a cleaned context, when a run drifts.",
        "fresh_start",
        fresh_start=_list("The usual model, then the cheaper.", _A_MODEL, 2, maxItems=2),
    ),
)
_BUDGET = _keys(
    "The limits of one run.",
    cost=_written("Such as 0.50, $0.50 or ¥2."),
    tokens=_of("integer", "Read and written, in all."),
    steps=_of("integer", "An agent's model calls, or a graph's nodes."),
    seconds=_of("number", "Time at work, without waits for a person."),
)
_AGENT = _keys(
    "An agent.",
    model=_A_MODEL,
    description=_text("What it is for, told to an agent that has it as a tool."),
    instructions=_text("What it is to do."),
    tools=_list("Names of tools, knowledge, MCP servers or their tools, other agents, or hand_off.", _text(), 0),
    output=_either("The answer's type: a type, a list of choices, or fields.", _TYPE, _CHOICES, _FIELDS),
    budget=_BUDGET,
    rate=_STARTS,
    cache=_of(_LIFETIME, "How long the answer to an identical input is reused, such as 1h."),
    context=_keys(
        "How the history is kept small.",
        keep=_of("integer", "How many of the newest steps are always sent whole."),
        limit=_of("integer", "Summarise above this many tokens."),
        every=_of("integer", "Summarise once this many steps have gathered."),
        each_step=_of("boolean", "Summarise each long result once it has been read."),
        model=_ref("model", "Writes the summaries."),
        off=_of("boolean", "Send the history untouched."),
    ),
    memory=_either(
        "Remembers facts about each scope from run to run.",
        _of("boolean"),
        _keys(
            "Memory in detail.",
            recall=_of("integer", "The most facts that are sent with one input."),
            model=_ref("model", "Picks out the facts."),
            single_user=_of("boolean", "Runs with no scope share one memory."),
        ),
    ),
)
_TO = _text("A node's name, or END.")
_NEXT = _either(
    "What follows: a node, END, or edges of which the first that holds is taken.",
    _TO,
    _list("", _keys("An edge. One without a condition is always taken.", "to", to=_TO, **_COMPARISONS)),
)
_NODE = _either(
    "A node. In its texts, {input} is the run's input, and {name} or {name.field} a node's result.",
    _keys(
        "Runs an agent.",
        "agent next",
        agent=_text("The agent's name."),
        input=_text("What it is given. The default is {input}."),
        next=_NEXT,
    ),
    _keys(
        "Calls a tool.",
        "tool next",
        tool=_text("The tool's name."),
        arguments=_map("By parameter.", {}),
        refused=_text("What follows if a person rejects the call, or the tool refuses it. By default the run fails."),
        next=_NEXT,
    ),
    _keys(
        "Waits for a person's answer.",
        "question next",
        question=_text("What is asked."),
        answer=_ref("field", "What the answer must be. The default is text."),
        next=_NEXT,
    ),
    _keys("Ends the run with a text.", "say", say=_written("The text.")),
    _keys("Ends the run by passing it to a person.", "hand_off", hand_off=_text("The reason.")),
)
SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "title": "tightrein",
    **_keys(
        "Agents, their tools and a graph.",
        model=_ref("model", "For each agent that names none. By default it is chosen from the environment."),
        budget=_BUDGET | {"description": "For the graph and each agent, where its own does not say."},
        journal=_text("Where runs are recorded: a file, from this file's folder."),
        agents=_named("Agents by name. Without a graph, the first is the one that runs.", _AGENT),
        tools=_named("HTTP tools by name.", _HTTP),
        knowledge=_named(
            "Documents to search, each set a tool by its name.", _either("Documents.", _PATHS, _KNOWLEDGE)
        ),
        mcp=_named("MCP servers by name.", _SERVER),
        models=_named("Models and routes, by a name of your own.", _A_MODEL),
        schedules=_named(
            "Runs at set times while the file is served, by name.",
            _keys(
                "A schedule.",
                "cron input",
                cron=_text('Such as "0 8 * * 1-5", in quotes.'),
                input=_written("What each run is given."),
                agent=_text("An agent's name. The default is the graph, or else the first agent."),
                zone=_text("Such as Asia/Shanghai. The default is UTC."),
                scope=_written("The user or tenant that the runs belong to."),
                catch_up=_of(_LIFETIME, "A missed tick still runs this long after its time. The default is 1h."),
            ),
        ),
        graph=_keys(
            "Fixed steps. Its answer is the last node's result.",
            "nodes",
            name=_text("Runs belong to it by this name. The default is the file's."),
            description=_text("What it is for."),
            start=_text("The first node. By default, the first that is listed."),
            fallback=_text("The node that follows when no edge holds, or a comparison cannot be made."),
            budget=_BUDGET,
            rate=_STARTS,
            nodes=_map("Nodes by name.", _NODE, minProperties=1),
        ),
    ),
    "$defs": {"model": _MODEL, "field": _FIELD},
}


def published() -> str:
    return json.dumps(SCHEMA, indent=1) + "\n"
