import asyncio
import sys

import pytest
from loopback import Raw

from tightrein import BadKey, Budget, ConfigError, Embeddings, Knowledge, Model, Money, Price, ProviderError
from tightrein.testing import no_requests

TOPICS = [("refund", "money back"), ("parcel", "dispatch"), ("kettle", "appliance")]
KEY = "sk-test-0123456789"


@pytest.fixture
def server(serve, needs):
    """A strict /embeddings. Like some real models, it calls even unrelated texts very alike."""
    needs("numpy")
    server = serve([])
    server.failures, server.reports_usage = [], True

    def respond(request, size):
        texts = request.get("input")
        well_formed = set(request) == {"model", "input"} and isinstance(texts, list) and 0 < len(texts) <= 64
        if server.paths[-1] != "/v1/embeddings" or not well_formed or not all(text.strip() for text in texts):
            server.objections.append(request)
        if (key := server.headers[-1]["Authorization"]) != f"Bearer {KEY}":
            return Raw(401, {"error": {"message": f"Incorrect API key: {key[7:]}"}})
        if server.failures:
            return server.failures.pop()
        vectors = [[2, *(int(any(word in text.lower() for word in topic)) for topic in TOPICS)] for text in texts]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        server.billed.append(sum(len(text.encode()) for text in texts))  # the most that a tokenizer could count
        usage = {"usage": {"prompt_tokens": server.billed[-1]}} if server.reports_usage else {}
        return Raw(200, {"object": "list", "data": data[::-1], **usage})

    server.respond = respond
    server.sent = lambda: [text for request in server.requests for text in request["input"]]
    server.embeddings = lambda budget=None, **options: Embeddings(
        server.model(**{"api_key": KEY, "price": Price(1, 0), **options}), budget=budget
    )
    return server


def headings(knowledge, query):
    return [hit.heading.removeprefix("Shop > ") for hit in knowledge.search(query)]


def test_meaning_and_keywords_are_fused_and_an_empty_result_stays_possible(docs, server):
    async def inside_a_loop():
        return Knowledge("docs", embeddings=server.embeddings())

    knowledge = asyncio.run(inside_a_loop())
    assert headings(Knowledge("docs"), "money back") == []
    assert headings(knowledge, "money back") == ["Refunds"]
    assert set(headings(knowledge, "money back Leeds")) == {"Refunds", "Shipping"}
    assert headings(knowledge, "Who won the World Cup?") == headings(knowledge, " ") == []
    assert knowledge.embeddings.usage.input_tokens == sum(server.billed)
    assert knowledge.embeddings.cost == Money("0.000001") * sum(server.billed)


def test_only_changed_chunks_are_embedded(docs, server):
    Knowledge("docs", embeddings=server.embeddings())
    server.requests.clear()
    knowledge = Knowledge("docs", embeddings=server.embeddings())
    moved = (docs / "policy.md").rename(docs / "terms.md")
    moved.write_text(moved.read_text().replace("two years", "ten years"))
    assert "ten years" in knowledge.search("appliance")[0].text
    assert server.sent() == ["Shop > Warranty\nKettles are guaranteed for ten years.", "appliance"]


@pytest.mark.parametrize(
    ("budget", "price", "most"),
    [(None, Price(0, 0), 1_000_000), (None, Price(10, 0), 100_000), (Budget(cost=0.2), Price(1, 0), 200_000)],
)
def test_the_ceiling_holds_and_keywords_cover_the_rest(docs, server, caplog, budget, price, most):
    (docs / "z.txt").write_text("\n\n".join(f"n{number} {'word ' * 400}" for number in range(520)))
    knowledge = Knowledge("docs", embeddings=server.embeddings(budget, price=price))
    assert knowledge.search("n519") and 0 < sum(server.billed) <= most
    assert "passages are found by keywords alone" in caplog.text and "has reached its budget" in caplog.text


def test_a_reply_with_no_usage_is_charged_at_its_worst_and_a_refused_one_is_free(docs, server):
    server.reports_usage, server.failures = False, [Raw(429, {"error": {"message": "slow down"}})]
    usage = Knowledge("docs", embeddings=server.embeddings()).embeddings.usage
    assert (len(server.requests), usage.requests, usage.estimated) == (2, 1, 1)
    assert sum(server.billed) <= usage.input_tokens < 2 * sum(server.billed)


def test_a_price_is_looked_up_and_an_unknown_one_is_never_zero(server):
    assert server.embeddings(name="text-embedding-3-small", price=None).cost == 0
    assert server.embeddings(price=None).cost is None
    with pytest.raises(ConfigError, match="No price is known"):
        server.embeddings(Budget(cost=1), price=None)


def test_a_bad_key_or_the_switch_stops_the_opening_and_no_key_is_shown(docs, server):
    with pytest.raises(BadKey) as raised:
        Knowledge("docs", embeddings=server.embeddings(api_key="wrong-key-123"))
    assert "Incorrect API key" in str(raised.value) and "wrong-key-123" not in str(raised.value)
    with no_requests(), pytest.raises(ProviderError, match="switched off"):
        Knowledge("docs", embeddings=server.embeddings())
    assert len(server.requests) == 1


@pytest.mark.parametrize("failure", [Raw(503), Raw(200, {"data": [{"embedding": [1]}]}), Raw(200, {"embedding": 1})])
def test_a_search_falls_back_to_keywords_when_the_provider_fails(docs, server, caplog, failure):
    knowledge = Knowledge("docs", embeddings=server.embeddings(retries=0))
    server.failures = [failure]
    assert headings(knowledge, "refund") == ["Refunds"] and "by keywords alone" in caplog.text


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match='the extra "embeddings"'):
        Embeddings(Model("local:any"))


def test_a_real_local_model_finds_by_meaning_from_its_name_or_its_folder(docs, needs):
    needs("onnxruntime")
    name, question = "Xenova/all-MiniLM-L6-v2", "When do I get my money back?"
    assert Knowledge("docs").search(question) == []
    knowledge = Knowledge("docs", embeddings=f"local:{name}")
    assert headings(knowledge, question) == ["Refunds"] and knowledge.embeddings.cost == 0
    assert headings(knowledge, "Who won the World Cup?") == headings(knowledge, "今天天气怎么样？") == []
    cached = needs("huggingface_hub").hf_hub_download(name, "tokenizer.json").removesuffix("tokenizer.json")
    assert headings(Knowledge("docs", embeddings=f"local:{cached}"), question) == ["Refunds"]
    with pytest.raises(ConfigError, match="cannot be loaded"):
        Embeddings("local:docs")


def test_a_folder_that_was_away_is_not_paid_for_again(docs, server):
    knowledge = Knowledge("docs", embeddings=server.embeddings())
    away = docs.rename("away")
    assert knowledge.search("money back") == []
    away.rename(docs)
    server.requests.clear()
    assert headings(knowledge, "money back") == ["Refunds"]
    assert server.sent() == ["money back"]
