from loopback import calls, says
from served import serving, until

from tightrein import Agent, tool


def submit(host, runnable, input, id, session=None):
    return host.call(host.submit(runnable._claim(input, id, session, None, None, None)))


def status(runnable, id, wanted):
    return until(lambda: (run := runnable.get(id)).status == wanted and run)


def test_a_decision_from_any_process_queues_a_served_run_again(serve):
    paid = []

    @tool(effect="write")
    def refund(order: str) -> str:
        """Pay an order back."""
        paid.append(order)
        return "paid"

    agent = Agent(serve([calls("refund", order="A1"), says("Refunded.")]).model(), tools=[refund])
    with serving(agent) as host:
        run, made = submit(host, agent, "Refund A1", "t1")
        assert (run.status, made) == ("queued", True)
        status(agent, "t1", "waiting").pending[0].approve(by="lead")
        assert status(agent, "t1", "done").text == "Refunded."
        assert submit(host, agent, "Refund A1", "t1")[1] is False
    assert paid == ["A1"]
