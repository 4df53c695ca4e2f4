"""Models that are made of PyTorch's own modules, against the same models run eagerly."""

import copy

import pytest

import fusec
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore:.*nested", "ignore:Support for mismatched")

WORDS, WIDTH, LENGTH = 11, 8, 5
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
PADDING = torch.arange(LENGTH) >= torch.tensor([[3], [LENGTH]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))
        self.register_buffer("causal", CAUSAL)

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, attn_mask=self.causal)[0]
        return x + self.mlp(x)


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)


@pytest.fixture(autouse=True)
def seeded_and_interpreted():
    with torch.random.fork_rng([]), interpreting():
        torch.manual_seed(0)
        yield


def losses_of(model, words, is_autocast):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for _ in range(4):
        with torch.autocast(words.device.type, torch.bfloat16, is_autocast):
            loss = F.cross_entropy(model(words).flatten(0, 1), words.roll(1, 1).flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("block", [encoder_layer, Block])
@pytest.mark.parametrize(
    ("place", "jit"),
    [("cpu", "background"), *(pytest.param("cuda", jit, marks=pytest.mark.gpu) for jit in ("background", "wait"))],
)
def test_a_transformer_trains_with_the_same_losses(place, jit, block, is_autocast):
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), block(), nn.Linear(WIDTH, WORDS)).to(place)
    words = torch.randint(WORDS, (2, LENGTH)).to(place)
    want = losses_of(copy.deepcopy(model), words, is_autocast)
    assert want[-1] < want[0] * 0.9
    got = losses_of(fusec.fuse(model, jit=jit), words, is_autocast)
    assert got == pytest.approx(want, rel=2e-2 if is_autocast else 1e-5)


@pytest.mark.parametrize("block", [encoder_layer, Block])
def test_eval_mode_gives_what_the_fast_paths_give(block):
    model, x = block().eval(), torch.randn(2, LENGTH, WIDTH)
    fused = fusec.fuse(model)
    for has_gradients, is_autocast in [(True, False), (False, False), (True, True), (False, True)]:
        tolerance = 5e-2 if is_autocast else 1e-5
        with torch.set_grad_enabled(has_gradients), torch.autocast("cpu", torch.bfloat16, is_autocast):
            torch.testing.assert_close(fused(x), model(x), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("padding", [PADDING, PADDING.flip(1)], ids=["at the ends", "in front"])
def test_an_encoder_gives_zeros_for_the_padding_that_its_fast_path_drops(padding):
    model, x = nn.TransformerEncoder(encoder_layer(), 1).eval(), torch.randn(2, LENGTH, WIDTH)
    for has_gradients in (True, False):
        with torch.set_grad_enabled(has_gradients):
            torch.testing.assert_close(fusec.fuse(model)(x, None, padding), model(x, None, padding))


@pytest.mark.filterwarnings("ignore")
def test_masks_mean_what_they_do_on_the_fast_path():
    layer, x = encoder_layer().eval(), torch.randn(2, LENGTH, WIDTH)
    hides_a_query, biases = torch.ones(LENGTH, LENGTH).triu() > 0, torch.eye(LENGTH) * -0.5

    def function(x):
        attended = layer.self_attn(x, x, x, need_weights=False, attn_mask=hides_a_query)[0]
        return attended, layer(x, hides_a_query), layer(x, biases, PADDING)

    with torch.no_grad():
        torch.testing.assert_close(fusec.fuse(function)(x), function(x), equal_nan=True)


def test_a_whole_transformer_takes_masks():
    model, x = nn.Transformer(WIDTH, 2, 1, 1, 16, dropout=0.0, batch_first=True), torch.randn(2, LENGTH, WIDTH)
    masks = {"src_mask": CAUSAL.T, "tgt_mask": CAUSAL, "memory_key_padding_mask": PADDING}
    torch.testing.assert_close(fusec.fuse(model)(x, -x, **masks), model(x, -x, **masks))


def test_convolutional_and_recurrent_networks():
    layers = nn.Conv1d(LENGTH, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.MaxPool1d(2)
    model, x = nn.Sequential(*layers, nn.LSTM(4, 3, bidirectional=True)).eval(), torch.randn(2, LENGTH, WIDTH)
    got, want = fusec.fuse(model)(x), model(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each[0].sum(), [*model.parameters()]) for each in (got, want)))
