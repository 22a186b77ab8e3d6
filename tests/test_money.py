import decimal
import pickle
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, strategies as st

from tightrein import ConfigError, Money, Price, Usage

amounts = st.builds(Money.of, st.integers(-(10**30), 10**30), st.sampled_from(["USD", "CNY"]))
rates, counts = st.decimals(0, 1000, places=6), st.integers(0, 10**7)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (0.1, "$0.10"),
        (1e-7, "$0.0000001"),
        (Decimal("1E+3"), "$1000.00"),
        (" usd 1,250.5 ", "$1250.50"),
        ("-$.5", "-$0.50"),
        *((yuan, "¥2.00") for yuan in ("¥2", "￥２", "2 CNY", "2元", "¥2 RMB")),
    ],
)
def test_money_is_read_as_people_write_it(written, shown):
    assert str(Money(written)) == shown


@pytest.mark.parametrize(
    "written", ["", "$", "€2", "2k", "$2 CNY", "1,5", "0,500", "1.2.3", "1 000", float("nan"), float("inf"), True, None]
)
def test_anything_else_is_refused(written):
    with pytest.raises(ConfigError, match="not an amount"):
        Money(written)


@given(amounts)
def test_money_survives_text_and_pickle(money):
    for back in (Money(str(money)), pickle.loads(pickle.dumps(money))):
        assert (back.units, back.currency, hash(back)) == (money.units, money.currency, hash(money))


def test_arithmetic_is_exact_in_any_decimal_context():
    with decimal.localcontext(prec=2):
        assert sum([Money(0.1)] * 3) == Money("1.2345") * 2 - "2.169" == 1 - Money(0.7) == 0.3
        assert (Money("1234.5678").amount, float(Money("¥0.5"))) == (Decimal("1234.5678"), 0.5)


@pytest.mark.parametrize(
    ("spec", "shown"), [(".2f", "-$1234.57"), (",.0f", "-$1,235"), ("10.1f", "  -$1234.6"), ("<11", "-$1234.567 ")]
)
def test_formatting_keeps_the_symbol_by_the_digits(spec, shown):
    assert format(Money(-1234.567), spec) == shown


def test_currencies_mix_at_one_setting(monkeypatch):
    assert Money("¥7.25") == Money(1) != "nonsense"
    monkeypatch.setenv("TIGHTREIN_CNY_PER_USD", "8")
    assert (str(Money("¥2") + 1), str(Money(1) + "¥2")) == ("¥10.00", "$1.25")
    assert Money("¥7.9") < Money(1) < "¥8.1"


@pytest.mark.parametrize("rate", ["0", "-7", "seven"])
def test_a_wrong_rate_is_named(monkeypatch, rate):
    monkeypatch.setenv("TIGHTREIN_CNY_PER_USD", rate)
    with pytest.raises(ConfigError, match="TIGHTREIN_CNY_PER_USD"):
        Money(1).to("CNY")


@given(rates, rates, counts, counts)
def test_a_bill_is_exact(input, output, read, written):
    bill = Price(input, output).of(Usage(read, written, cached_tokens=read // 2))
    assert Fraction(bill.amount) == (Fraction(input) * read + Fraction(output) * written) / 10**6


@given(st.builds(Price, rates, rates, rates, rates), st.builds(Usage, counts, counts, counts, counts))
def test_no_report_of_caching_takes_a_bill_below_zero_or_above_the_dearest_rates(price, usage):
    per_input, per_output = price.dearest
    assert 0 <= price.of(usage).units <= per_input * usage.input_tokens + per_output * usage.output_tokens


def test_a_price_bills_in_its_own_currency():
    assert str(Price("¥2", "¥8", cached=0).of(Usage(10**6, 10**6, cached_tokens=500_000))) == "¥9.00"


@pytest.mark.parametrize(("rates", "told"), [(("¥2", 8), "one currency"), ((1, -2), "negative")])
def test_a_wrong_price_is_refused(rates, told):
    with pytest.raises(ConfigError, match=told):
        Price(*rates)
