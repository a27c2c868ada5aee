"""The reference kernels under torch.compile, which fuses their many small passes."""

from isoshard.quant.kernels import reference
from isoshard.runtime.compiling import on_first_call

row_amax = on_first_call(reference.row_amax)
quantize_rows = on_first_call(reference.quantize_rows)
quantize_blocks = on_first_call(reference.quantize_blocks)
dequantize_rows = on_first_call(reference.dequantize_rows)
dequantize_blocks = on_first_call(reference.dequantize_blocks)
