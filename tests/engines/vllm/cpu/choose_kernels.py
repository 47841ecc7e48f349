"""Has vLLM's generator instantiate only the attention kernels that the tests use, fp8 included."""

import generate_cpu_attn_dispatch as generator

generator.HEAD_DIMS_32, generator.HEAD_DIMS_16 = [32, 64, 256], []
cases = generator.generate_cases_for_isa_group(["VEC"], include_fp8=True)
generator.generate_cases_for_isa_group = lambda *_, **__: cases
generator.main()
