"""A traced chain as JSON that later versions of fusec read, without any of the user's code.

Users keep these texts in their files. Any change that an older reader would refuse or misread needs a new VERSION,
and the reader must go on reading all earlier ones. Nothing has a name: a tensor, a scalar or an index is its number.

    chain     {"format": "fusec-chain", "version": 1, "settings": {...}, "variables": [variable...],
               "arguments": [[dtype, [whole...]]...], "values": trace, "for_gradients": trace, "same" or null}
    variable  {"argument": n, "axis": n, "least": n, "most": n or null}: an extent that may change
    whole     an integer, or a polynomial [[coefficient, variable...]...]
    trace     {"feeds": [argument...], "constants": [[dtype, [extent...], base64 of little-endian C order]...],
               "ops": [op...], "outputs": [tensor...], "detached": [tensor...], "checks": [[tensor, message]...]}
              The tensors are numbered in this order: those that are fed, the constants, the results of the ops.
    op        {"free": [whole...], "summed": [whole...], "reducer": name, "is_named": bool, "body": node}
              The lists have the extents of its indices, which are numbered with the free ones first.
    node      ["read", tensor, [affine...]], ["gather", tensor, [node...]], ["position", affine],
              ["apply", operator, dtype, [node...]], ["const", dtype, value], ["number", dtype, value],
              ["scatter", node, [key...], [place...]] or ["put", node, [key...], [place...], rest]
    affine    [offset, [[index, factor]...]], where the offset and the factors are wholes
    value     a whole, a bool, or Python's text of a float or a complex number. Only a const is compiled in.
"""

FORMAT = "fusec-chain"
VERSION = 1
