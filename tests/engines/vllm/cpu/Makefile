# vLLM's AVX2 kernels, without oneDNN and libnuma. `setup` passes SRC and PY.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
TORCH := $(shell $(PY) -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)")
PYINC := $(shell $(PY) -c "import sysconfig; print(sysconfig.get_path('include'))")

CXXFLAGS = -std=gnu++20 -O2 -DNDEBUG -w -fPIC -fopenmp -mavx2 -mf16c \
	-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 \
	-I$(SRC)/csrc -I$(TORCH)/include -I$(TORCH)/include/torch/csrc/api/include -I$(PYINC)
VPATH = $(SRC)/csrc/cpu:$(SRC)/csrc/cpu/sgl-kernels:$(SRC)/csrc/moe:$(HERE)
LISTED := $(shell sed -n '/set(VLLM_EXT_SRC_AVX2/,/)/p' $(SRC)/cmake/cpu_extension.cmake | grep -o '[a-z0-9_]*\.cpp')
UNITS := cpu_attn no_onednn $(filter-out cpu_attn dnnl_kernels,$(LISTED:.cpp=))

_C.abi3.so: $(UNITS:=.o)
	$(CXX) -shared -fopenmp -o $@ $^ -L$(TORCH)/lib -ltorch -ltorch_cpu -lc10

# Parsing torch's headers is most of each unit's time.
torch.h.gch:
	echo '#include <torch/all.h>' >torch.h
	$(CXX) $(CXXFLAGS) -x c++-header -o $@ torch.h

%.o: %.cpp torch.h.gch
	$(CXX) $(CXXFLAGS) -include torch.h -c -o $@ $<

cpu_attn.o: dispatch.stamp
dispatch.stamp:
	PYTHONPATH=$(SRC)/csrc/cpu $(PY) $(HERE)choose_kernels.py
	touch $@
