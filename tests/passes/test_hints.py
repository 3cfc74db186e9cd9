import fissile
from fissile.ir.interpret import interpret
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.tangles import noise


def test_a_hint_beats_the_devices_of_a_split():
    b = fissile.Builder()
    x = b.input("x", (1, 4, 12, 12))
    for name in ("first", "second", "third"):
        with b.named(name):
            x = b.conv(x, noise(4, 4, 3, 3), padding="same")
    graph = b.build(x)
    model = fissile.compile(graph, split="h:1@cpu,1@cpu", hints={"second": "reference"})
    products = [step for step in model.report.steps if not step.kernel.startswith("copy")]
    assert {step.target for step in products if "second" in step.nodes} == {"reference"}
    assert {step.target for step in products if "first" in step.nodes} == {"cpu"}
    assert_same_outputs(model.run(feeds_for(graph)), interpret(graph, feeds_for(graph)))
