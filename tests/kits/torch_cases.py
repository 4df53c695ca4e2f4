"""Expressions in `x` and `y` that use PyTorch's functions: all of the core, and samples of those made of it."""

from tests.kits.eager_cases import IN_PLACE_OPERATORS, OPERATORS, lines

_TORCH_UNARY = """
abs absolute neg negative sqrt rsqrt exp exp2 expm1 log log2 log10 log1p square reciprocal sign sigmoid sin cos tan
sinh cosh tanh asin acos atan asinh acosh atanh arcsin arccos arctan arcsinh arccosh arctanh erf erfc erfinv i0 lgamma
floor ceil trunc round deg2rad rad2deg logical_not bitwise_not relu conj_physical
"""
_TORCH_BINARY = """
add sub subtract mul multiply div divide true_divide floor_divide remainder fmod pow float_power atan2 arctan2 hypot
copysign nextafter heaviside lt le gt ge eq ne less less_equal greater greater_equal not_equal logical_and logical_or
logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
"""
_TORCH_SPECIAL = "erf erfc erfcx erfinv exp2 expm1 log1p i0 i1 round expit gammaln"

TORCH_ELEMENTWISE = [
    *(f"torch.{name}(x)" for name in _TORCH_UNARY.split()),
    *(f"torch.{name}(x, y)" for name in _TORCH_BINARY.split()),
    *(f"torch.special.{name}(x)" for name in _TORCH_SPECIAL.split()),
    *OPERATORS,
    *lines("""
x.isnan(); x.isinf(); x.isfinite(); x.signbit(); x.angle(); x.positive(); x.conj(); x.real; torch.imag(x); x.imag
torch.maximum(x, y); x.minimum(y); x.fmax(y); x.fmin(y); torch.logaddexp(x, y)
x.div(y, rounding_mode="floor"); x.round(decimals=1); torch.complex(x, y)
x.round(decimals=-1); F.relu(x); F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x); F.silu(x * 1, inplace=True)
torch.where(x != 0, x, y); torch.where(x != 0, 0.0, -1e4); x.where(x != 1, y); torch.where(x != 0, input=y, other=x)
x.masked_fill(x != 1, 2.5); x.masked_fill(x == 0, y); x.clamp(0, 1); x.clamp(min=y); torch.clip(x, max=y)
x.clamp(-0.5, 0.5); x.clamp(2, 1); x.clamp(y, y * 2); x.clamp(y, y); x.clamp(-y, y)
x.float(); x.double(); x.half(); x.bfloat16(); x.bool(); x.cfloat(); x.cdouble(); x.type(torch.float64)
x.to(torch.complex64); x.to(x.device, dtype=torch.float32); torch.full_like(x, 2.5)
torch.mul(x, y, out=torch.zeros((x * y).shape, dtype=torch.float64))
torch.tensor(2.0) * x; torch.tensor([3]) // x; torch.tensor([3.0]) ** x; torch.tensor([5]) % x; torch.tensor(1) == x
torch.tensor([6]) & x; torch.tensor([6]) | x; torch.tensor([6]) ^ x; torch.tensor([6]) << x; torch.tensor([6]) >> x
torch.tensor([7.0]).where(x != 0, x)
"""),
]

TORCH_WRITES = lines("""
x.clone().clamp_(-1, 1); x.clone().clip_(y); x.clone().masked_fill_(x == 1, 3); x.clone().tril_(); x.clone().triu_(1)
x.clone().addcmul_(x, y); x.clone().addcdiv_(x, y + 9, value=2); x.clone().lerp_(y, 0.25); x.clone().clamp_min_(0)
x.clone().clamp_max_(y); x.clone().copy_(y); x.clone().fill_(2); x.clone().zero_(); x.clone().add_(y, alpha=3)
""")

TORCH_IN_PLACE = [
    *IN_PLACE_OPERATORS,
    *(f"x.clone().{name}_()" for name in _TORCH_UNARY.split()),
    *(f"x.clone().{name}_(y)" for name in _TORCH_BINARY.split()),
    *TORCH_WRITES,
]

TORCH_ARRAYS = lines("""
torch.view_as_real(x * 1j); torch.view_as_complex(torch.stack([x, y], -1).real.double().contiguous())
torch.sum(x); x.sum(0); x.sum((0, -1), True); x.sum(dim=()); x.sum(-1, dtype=torch.float64); torch.prod(x); x.prod(0)
x.mean(); x.mean(0); torch.mean(x, dim=(), keepdim=True); x.mean(-1, dtype=torch.float64); x.trace()
torch.max(x, y); x.min(other=y)
x.max(); torch.min(x); x.max(0)[0]; x.min(dim=-1, keepdim=True).values; x.amax(); x.amax(0); torch.amin(x, (0, -1))
x.any(); x.any(0); x.all(-1, True); x.all(dim=()); x.var(); x.var(0, False); x.var(False); x.real.var(-1, correction=3)
x.std(); x.std(0); torch.std(x, -1, keepdim=True, correction=0)
x.norm(); x.norm(dim=0); torch.norm(x, 2); x.norm(p=2, dim=-1, keepdim=True); torch.linalg.norm(x)
torch.linalg.norm(x, dim=-1); torch.linalg.norm(x, "fro"); torch.linalg.vector_norm(x, dim=0)
x.softmax(0); torch.softmax(x, -1, torch.float64); F.softmax(x, dim=-1); x.log_softmax(-1); F.log_softmax(x, 0)
x.logsumexp(0); torch.logsumexp(x, (0, -1), True); torch.special.logsumexp(x, -1); torch.special.softmax(x, 0)
torch.special.log_softmax(x, 0); torch.sum(x, 0, out=torch.zeros(x.shape[1:], dtype=torch.float64))
x @ y; x.matmul(y); torch.linalg.matmul(x, y); x.mm(y); torch.bmm(x, y); x.mv(y[0]); x.dot(y); x.vdot(y); x.inner(y)
x.outer(y); torch.kron(x, y); torch.tensordot(x, y, 1); torch.tensordot(x, y, dims=x.dim()); torch.tensordot(x, y, 0)
torch.linalg.vecdot(x, y); torch.linalg.vecdot(x, y[:1], dim=0); torch.linalg.multi_dot([x, y, x]); F.linear(x, y)
F.linear(x, y, y[0]); torch.addmm(x, x, y); x.addmm(x, y, beta=2, alpha=3); torch.baddbmm(x, y, y, beta=0)
torch.einsum("...i,...i", x, y); torch.einsum("...i,...i->", x, y); torch.einsum("...,...", x, y)
torch.einsum("ij->j", x); torch.einsum("ii->i", x); torch.einsum("ij->ji", x); torch.einsum("i,j->i", x, y)
torch.einsum("ij,jk,kl", x, y, x); torch.einsum("ij,jk,ik->ik", [x, y, x]); torch.einsum("i,->i", x, y[0])
x.T; x.mT; x.H; x.mH; x.t(); x.adjoint(); x.transpose(0, -1); x.swapaxes(0, -1); torch.swapdims(x, -1, 0)
x.permute(1, 0); x.movedim(0, -1); torch.moveaxis(x, -1, 0); x.unsqueeze(-1); x.squeeze(); x.squeeze(0); x.flip(0)
x.reshape(-1); x.view(*x.shape, 1); x.reshape_as(y); x.view_as(y); x.flatten(); x.flatten(-2); x.ravel(); x[::2].ravel()
x.unflatten(-1, (1, -1)); x.expand(2, *x.shape); x[:1].expand_as(y); torch.broadcast_to(x, (1, *x.shape)); x.diagonal()
x.diagonal(1, -1, 0); torch.linalg.diagonal(x); x.diag(); x.diag(1); x.tril(); torch.triu(x, diagonal=1)
x.split(2); x.split([1, 2], -1); x.chunk(2); (*x.unbind(-1), x); x[0]; x[..., 1:]; x[[0, -1]]; x.contiguous()
x.T.contiguous(); x.clone(); x.conj(); x.resolve_conj(); x.conj_physical(); x.real; +x; x.to(x.dtype); x.type_as(y)
x.to(y); x.int(); x.long(); x.round(); x.index_select(0, torch.tensor([0, 0])); torch.arange(9.0)[(x != 0).long()]
torch.cat([x, y]); torch.concat([x, torch.tensor([]), y], -1); torch.concatenate([x, y], dim=-1); torch.stack([x, y])
torch.zeros_like(x); torch.ones_like(x); torch.empty_like(x).shape; x.new_zeros(2); x.new_ones((1, 2))
x.new_empty(2).shape; x + torch.zeros(1); x * torch.ones(()); torch.empty(2).ndim; x * torch.eye(1)
x * torch.full((), 2); x * torch.full((1,), 2.5); x * torch.full((1,), 1j); x * torch.full((1,), True)
x.add(y, alpha=2); torch.sub(x, y, alpha=0.5); x.detach()
x.narrow(0, 1, 2); x.select(-1, 1); x.short(); x.char(); x.abs().byte(); x.cuda() if x.is_cuda else x.cpu(); x.data
x.max(0).indices; x.addcmul(x, y, value=2); x.addcdiv(x, y * y + 9); x.lerp(y, x); x.clamp_min(y); x.clamp_max(1)
x.nbytes; x.is_cpu; x.layout == torch.strided; x.is_nested or x.is_sparse or x.is_sparse_csr or x.is_quantized
x.is_mkldnn or x.is_meta or x.is_mps or x.is_xpu or x.is_xla; x.new_tensor([1, 2])
x.size(); x.dim(); x.numel(); x.itemsize; x.is_complex(); x.is_floating_point(); x.is_cuda
""")

LONG_TAIL_NAMES = {
    "i": "y[:, 0].abs().long()",  # classes from 0 to 3, of the shape (2, 6)
    "v": "y[0, :, 0]",  # one number for each channel
    "p": "(x + 3) / 6",  # probabilities, with 0 and 1
    "sign": "(y > 0) * 2 - 1",
    "image": "x.view(1, 2, 4, 6)",
    "volume": "x.view(1, 2, 2, 3, 4)",
}
"""What the expressions below use beside `x` and `y`, which have the shape (2, 4, 6) and values from -3 to 3."""

TORCH_LONG_TAIL = lines("""
F.threshold(x, 1, 5); F.threshold_(x * 1, 0, -1); F.relu_(x * 1); F.relu6(x * 3); F.hardtanh(x); F.hardtanh_(x * 1, 0)
F.elu(x, 0.5); F.elu_(x * 1); F.selu(x); F.selu_(x * 1); F.celu(x, 2); F.celu_(x * 1); F.glu(x, 1); F.prelu(x, v)
F.leaky_relu(x, 0.2, inplace=False); F.leaky_relu_(x * 1); F.rrelu(x); F.rrelu_(x * 1); F.logsigmoid(x * 300)
F.hardshrink(x); F.softshrink(x, 1); F.tanhshrink(x); F.softsign(x); F.softplus(x * 300); F.softplus(x, 2, 3)
F.softmin(x, 1); F.tanh(x); F.sigmoid(x); F.hardsigmoid(x); F.hardswish(x); F.mish(x * 20)
x.div(2, rounding_mode="trunc"); F.dropout(x, 0.0); F.dropout1d(x, training=False); F.dropout2d(image, 0)
F.dropout3d(volume, 0.5, False); F.alpha_dropout(x); F.feature_alpha_dropout(x); p.logit(0.2); x.sinc(); x.frac()
x.sgn(); (1 / x.detach()).nan_to_num(0, 9, -9); torch.xlogy(x, p + 1); torch.special.xlog1py(2, p)
torch.special.entr(p + 1); torch.logaddexp2(x, y); x.ldexp(i[0]); torch.special.ndtr(x); torch.special.log_ndtr(x * 9)
torch.special.ndtri(p / 2 + 0.25); (p + 1).digamma(); torch.rsub(x, y); (p + 2).mvlgamma(2)
torch.special.modified_bessel_i0(x); x.isclose(y); x.log().isneginf(); torch.isin(x, v)
F.layer_norm(x, (6,), y[0, 0], y[0, 1]); F.layer_norm(x, (4, 6)); F.rms_norm(x, (6,), y[0, 0]); F.group_norm(x, 2, v, v)
F.batch_norm(x, v.detach(), v.detach().abs() + 1, v, v); F.batch_norm(x, None, None, v, training=True)
F.instance_norm(x, bias=v); F.local_response_norm(x, 2); F.normalize(x); F.normalize(x, 1, -1)
torch._weight_norm(x[0], v[:, None]); x.renorm(2, 1, 6); F.cross_entropy(x, i)
F.cross_entropy(x, i, v.detach().exp(), ignore_index=1, label_smoothing=0.1); F.cross_entropy(x, p)
F.nll_loss(x[..., 0], i[:, 0], reduction="none"); F.nll_loss(x[0, :, 0], i[0, 0])
F.linear_cross_entropy(x[0].T, y[0, :, :4], i[0]); F.mse_loss(x, y); F.l1_loss(x, y, reduction="sum")
F.smooth_l1_loss(x, y, beta=2); F.huber_loss(x, y, "none", 1.5); F.binary_cross_entropy(p, y.detach().sigmoid())
F.binary_cross_entropy((x * 90).sigmoid(), p.detach().flip(0))
F.binary_cross_entropy_with_logits(x * 30, p, pos_weight=y.detach()[0, 0])
F.kl_div(y, p.detach(), reduction="batchmean"); F.poisson_nll_loss(x, p + 1, full=True); F.gaussian_nll_loss(x, y, p)
F.margin_ranking_loss(x, y, sign, 1); F.hinge_embedding_loss(x, sign); F.soft_margin_loss(x, y)
F.multilabel_soft_margin_loss(x[0], p[1]); F.multilabel_margin_loss(x[:, 0], i - 1)
F.multi_margin_loss(x[0].T, i[0], 2, weight=v.detach()); F.cosine_embedding_loss(x[0], y[0], sign[0, :, 0])
F.triplet_margin_loss(x[0], x[1], y[0], swap=True); F.triplet_margin_with_distance_loss(x[0], x[1], y[0])
F.cosine_similarity(x, y); F.pairwise_distance(x, y); F.pdist(x[0], 1); torch.cdist(x, x); torch.cdist(x, y, torch.inf)
x.dist(y, 3); x.norm(0.5, 1); torch.linalg.matrix_norm(x, 1); F.scaled_dot_product_attention(x, y, y, is_causal=True)
F.scaled_dot_product_attention(x, y, x, y[..., :4] > 1, scale=0.3)
F.scaled_dot_product_attention(image, y[None, :1], x[None, 1:], y[0, :, :4], enable_gqa=True)
F.multi_head_attention_forward(x, y, y, 6, 2, p[0, :3].repeat(6, 1), None, None, None, True, 0.0, y[1].T @ p[0], None)
F.embedding(i, x[0], padding_idx=1); F.embedding(i, x[0], scale_grad_by_freq=True); F.one_hot(i, 5)
x.gather(1, i[:, None]); F.embedding_bag(i, x[0]); F.embedding_bag(i[0], x[0], torch.tensor([0, 2, 2]), mode="max")
F.max_unpool1d(*F.max_pool1d_with_indices(x, 2), 2); F.max_unpool2d(*F.max_pool2d_with_indices(image, 2), 2)
F.max_unpool3d(*F.max_pool3d_with_indices(volume, 2), 2)
F.grid_sample(image, y.view(1, 4, 6, 2) * 0.43, align_corners=False)
x.take(i); x.index_fill(1, i[0, :2], 7); F.bilinear(x, y, y.view(8, 6)[:6].expand(4, 6, 6), v)
torch.addmv(v, x[0], y[0, 0]); x[0].addr(v, y[0, 0]); x[..., :3].cross(y[..., 3:], -1)
torch.addbmm(v, x, y.mT, alpha=2); torch.linalg.matrix_power(x[..., :4], 3); torch.linalg.vander(v)
F.conv1d(x, y[..., :2].reshape(4, 2, 2), v, 2, 1, 2, 2); F.conv2d(image, y.view(4, 2, 2, 3), padding="same")
F.conv3d(volume, y.view(3, 2, 2, 2, 2)); F.conv_transpose1d(x, y.view(4, 4, 3), None, 2, 1, 1, 2)
F.conv_tbc(x, y.mT, v); F.conv_transpose2d(image, y.view(2, 4, 2, 3), v, (1, 2), 1, dilation=2)
F.conv_transpose3d(volume, y.view(2, 3, 2, 2, 2)); F.avg_pool1d(x, 3, 2, 1, True, False)
F.avg_pool2d(image, 3, 2, 1, True); F.avg_pool3d(volume.float(), 2, divisor_override=3); F.max_pool1d(x, 2)
F.max_pool2d(image, 3, 2, 1, ceil_mode=True); F.max_pool3d(volume, 2, 1); F.max_pool1d_with_indices(x, 3, 1)
F.max_pool2d_with_indices(image, 2, 1, 1, 2); F.max_pool3d_with_indices(volume, 2); F.lp_pool1d(p + 1, 2, 2)
F.lp_pool2d(p + 1, 3, 2); F.lp_pool3d(volume.float().exp(), 2, 2); F.adaptive_avg_pool1d(x, 4)
F.adaptive_avg_pool2d(image, (2, 4)); F.adaptive_avg_pool3d(volume, 2); F.adaptive_max_pool1d(x, 4)
F.adaptive_max_pool2d(image, 1); F.adaptive_max_pool3d(volume, 2); F.adaptive_max_pool1d_with_indices(x, 3)
F.adaptive_max_pool2d_with_indices(image, 3); F.adaptive_max_pool3d_with_indices(volume, (1, 2, 3)); x.unfold(2, 3, 2)
F.unfold(image, (2, 3), 2, 1, 2); F.fold(x, (3, 4), 2); F.fold(x, (4, 6), 2, 2, (2, 0), 2)
F.interpolate(image, scale_factor=2); F.interpolate(x, 4, mode="nearest-exact")
F.interpolate(x, scale_factor=1.7, mode="linear"); F.interpolate(image, (7, 3), mode="bicubic")
F.interpolate(image.float(), (3, 2), mode="bilinear", antialias=True)
F.interpolate(volume, 3, mode="trilinear", align_corners=True); F.upsample(x, 3, mode="area")
F.upsample_nearest(volume, 3); F.upsample_bilinear(image, 5); F.affine_grid(x[:, :2, :3], (2, 1, 3, 4), False)
F.pixel_shuffle(x.view(4, 2, 6), 2); F.pixel_unshuffle(x, 2); F.channel_shuffle(x, 2); F.native_channel_shuffle(x, 2)
F.pad(x, (1, -2, 0, 1), value=3); F.pad(x, (2, -1), "reflect"); F.pad(x, (1, 2, 3, 0), "replicate")
F.pad(x, (-1, 2), "circular"); x.roll((1, -2), (1, 2)); x.roll(5); x.repeat(2, 1, 1, 2); x.tile(2)
x.repeat_interleave(2, 1); x.repeat_interleave(torch.tensor([1, 2]), 0); x.rot90(1, (1, 2)); x.diag_embed(1)
torch.block_diag(x[0], v); torch.hstack([x, y]); x.tensor_split(4, 2); torch.meshgrid(v, v, indexing="xy")
(x[0] * 1).fill_diagonal_(2); x.type(torch.FloatTensor)
x.select_scatter(y[0], 0, 1); x.new_full((2,), 3); x.clone(memory_format=torch.contiguous_format)
x.to(y, non_blocking=True); x.cumsum(1); i.int().cumsum(1); x.cumprod(-1); x.cummax(2); x.cummin(1); x.logcumsumexp(1)
x.argmax(); x.argmin(1, True); x.min(1); x.aminmax(dim=1); x.nansum(0); x.nanmean(); x.count_nonzero(1)
torch.var_mean(x, 1); torch.std_mean(x, correction=0); x.diff(2); torch.trapezoid(x, y)
torch.bucketize(x, torch.arange(3.0), right=True); torch.gradient(x, dim=2); x * x.element_size()
torch.gru_cell(x[0], y[0, :, :2], y.view(8, 6)[:6], x.view(24, 2)[:6])
torch.lstm_cell(x[0], [y[0, :, :2]] * 2, y.view(8, 6), x.view(24, 2)[:8])
torch.special.i0e(x * 30); torch.special.i1e(x * 300); torch.special.legendre_polynomial_p(x, 4)
torch.special.shifted_chebyshev_polynomial_v(p, 3); torch.special.hermite_polynomial_h(x, 0)
x.mT.contiguous(memory_format=torch.contiguous_format); torch.asarray(x.detach(), dtype=torch.float32, copy=True)
""")
