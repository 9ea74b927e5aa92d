# A sanitised copy of plugin/core is preloaded into pytest, where its symbols take the place of the
# installed library's. test_sanitizers.py checks that they do. Copies of plugin/triton, of
# plugin/tensorrt and of the backend run in a real Triton.

SANITIZERS := address thread
SANITIZE_address := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZE_thread := -fsanitize=thread
# Neither Python nor Triton frees much at exit.
OPTIONS := ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1:history_size=7
# Python is no C++ program, so exceptions need libstdc++ loaded early.
RUNTIME_address = $(foreach name,asan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))
RUNTIME_thread = $(foreach name,tsan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))
# Older sanitizers cannot place their shadow memory where addresses are randomised widely.
FIXED_ADDRESSES := $$(setarch -R true 2>/dev/null && echo setarch -R)
SANITIZED := $(FIXED_ADDRESSES) env $(OPTIONS)
QUIET_PYTEST := $(BIN)/pytest -q -m "not gpu" -p no:cacheprovider

THREADED_TESTS := tests/faults/test_sanitizers.py tests/plugin/lookup/test_lookup.py \
	tests/plugin/updates/test_updates.py tests/plugin/updates/test_against_a_dictionary.py \
	tests/plugin/stores/test_rocksdb.py
TESTS_thread := $(THREADED_TESTS)
TESTS_address := $(THREADED_TESTS) tests/faults/test_fuzzing.py tests/faults/test_limits.py \
	tests/hps_config/test_config.py tests/plugin/core/test_cache_plan.py tests/plugin/updates/test_update_log.py \
	tests/plugin/core/test_available_memory.py

CORE := $(wildcard plugin/core/*/*.cpp)
ADAPTER := $(filter-out %/registration.cpp,$(wildcard plugin/tensorrt/*.cpp))
IN_TRITON := $(wildcard plugin/triton/*.cpp plugin/triton/gate/*.cpp plugin/tensorrt/*.cpp) \
	tests/serving/native/counting_cache.cpp tests/faults/native/in_triton.cpp
BACKEND := $(wildcard serving/backend/executor/*.cpp serving/backend/executor/encoder/*.cpp \
	serving/backend/triton/*.cpp)
JSON_HEADERS = $(shell $(BIN)/python -c "import site; print(site.getsitepackages()[0])")/nlohmann_json/include

.PHONY: sanitize sanitized-builds $(SANITIZERS:%=sanitize-%)
sanitize: $(SANITIZERS:%=sanitize-%)

define SANITIZED_BUILD
COMPILE_$1 = $$(CXX) -std=c++17 -g1 -fPIC -fvisibility=hidden -ffp-contract=off \
	-D_GLIBCXX_ASSERTIONS $$(SANITIZE_$1) -Iplugin -Iserving -Ibuild/cmake/generated \
	-isystem $$(JSON_HEADERS)

# Parsing the standard library for each file would take most of the time.
build/$1/standard.h.gch: | build/cmake/build.ninja
	@mkdir -p $$(@D)
	@echo '#include <bits/stdc++.h>' >$$(basename $$@)
	@$$(COMPILE_$1) $$(basename $$@) -o $$@

build/$1/%.o: %.cpp $$(filter %.h,$$(NATIVE)) build/$1/standard.h.gch
	@mkdir -p $$(@D)
	@$$(COMPILE_$1) -include build/$1/standard.h -c $$< -o $$@

build/$1/libcore.so: $$(CORE:%.cpp=build/$1/%.o)
	@$$(CXX) -shared $$(SANITIZE_$1) -Wl,--version-script=plugin/exports.map $$^ -o $$@

build/$1/libtriton_parts.so: $$(IN_TRITON:%.cpp=build/$1/%.o)
	@$$(CXX) -shared $$(SANITIZE_$1) $$^ -o $$@

build/$1/libtriton_hotrow.so: $$(BACKEND:%.cpp=build/$1/%.o)
	@$$(CXX) -shared $$(SANITIZE_$1) -Wl,-z,nodelete $$^ -o $$@

# Starts the sanitizer first. Started from p11-kit's constructor, it breaks glibc's locale lock, and
# Triton may then hang at exit.
build/$1/libfirst.so: | build/$1/libcore.so
	@$$(CXX) -shared -fPIC $$(SANITIZE_$1) -Wl,-z,initfirst -x c++ /dev/null -o $$@

sanitized-builds sanitize-$1: build/$1/libcore.so build/$1/libfirst.so build/$1/libtriton_parts.so \
		build/$1/libtriton_hotrow.so
sanitize-$1: | dev-setup
	@$$(SANITIZED) HOTROW_TEST_SANITIZER=$1 LD_PRELOAD="$$(RUNTIME_$1) $$(CURDIR)/$$<" \
		$$(QUIET_PYTEST) --capture=sys $$(TESTS_$1)
	@$$(SANITIZED) HOTROW_TEST_IN_TRITON="$$(RUNTIME_$1) \
		$$(abspath $$(addprefix build/$1/,libfirst.so libcore.so libtriton_parts.so))" \
		$$(QUIET_PYTEST) tests/faults/test_sanitized_triton.py
endef
$(foreach sanitizer,$(SANITIZERS),$(eval $(call SANITIZED_BUILD,$(sanitizer))))

.PHONY: fuzz-plugin-data
sanitize: fuzz-plugin-data
sanitized-builds: build/address/fuzz_plugin_data
ROUNDS ?= 20000

build/address/fuzz_plugin_data: \
		$(patsubst %.cpp,build/address/%.o,$(CORE) $(ADAPTER) tests/faults/native/fuzz_plugin_data.cpp)
	@$(CXX) $(SANITIZE_address) $^ -o $@

fuzz-plugin-data: build/address/fuzz_plugin_data
	@$(FIXED_ADDRESSES) $< $(CURDIR)/tests/fixtures/bundle_v1/hps.json $(ROUNDS) 2>$<.log \
		|| { tail -n 60 $<.log; false; }
