// Calls every entry point of CANN on the cases in cases.txt, whose tensors are in data.bin, and writes that
// back. Each case is also made wrong in every way that must give a status.
#include <aclnn_add_example.h>
#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_allto_all_all_gather_batch_mat_mul.h>
#include <aclnnop/aclnn_allto_allv_grouped_mat_mul.h>
#include <aclnnop/aclnn_apply_rotary_pos_emb.h>
#include <aclnnop/aclnn_apply_rotary_pos_emb_v2.h>
#include <aclnnop/aclnn_batch_mat_mul_reduce_scatter_allto_all.h>
#include <aclnnop/aclnn_dequant_rope_quant_kvcache.h>
#include <aclnnop/aclnn_distribute_barrier.h>
#include <aclnnop/aclnn_ffn.h>
#include <aclnnop/aclnn_ffn_v2.h>
#include <aclnnop/aclnn_ffn_v3.h>
#include <aclnnop/aclnn_flash_attention_score.h>
#include <aclnnop/aclnn_flash_attention_score_grad.h>
#include <aclnnop/aclnn_fused_infer_attention_score_v4.h>
#include <aclnnop/aclnn_grouped_mat_mul_allto_allv.h>
#include <aclnnop/aclnn_grouped_matmul_add.h>
#include <aclnnop/aclnn_grouped_matmul_finalize_routing_v2.h>
#include <aclnnop/aclnn_grouped_matmul_finalize_routing_v3.h>
#include <aclnnop/aclnn_grouped_matmul_finalize_routing_weight_nz.h>
#include <aclnnop/aclnn_grouped_matmul_finalize_routing_weight_nz_v2.h>
#include <aclnnop/aclnn_grouped_matmul_swiglu_quant.h>
#include <aclnnop/aclnn_grouped_matmul_v4.h>
#include <aclnnop/aclnn_grouped_matmul_v5.h>
#include <aclnnop/aclnn_incre_flash_attention_v4.h>
#include <aclnnop/aclnn_inplace_matmul_all_reduce_add_rms_norm.h>
#include <aclnnop/aclnn_interleave_rope.h>
#include <aclnnop/aclnn_mla_prolog_v2_weight_nz.h>
#include <aclnnop/aclnn_mla_prolog_v3_weight_nz.h>
#include <aclnnop/aclnn_moe_compute_expert_tokens.h>
#include <aclnnop/aclnn_moe_distribute_combine.h>
#include <aclnnop/aclnn_moe_distribute_combine_add_rms_norm.h>
#include <aclnnop/aclnn_moe_distribute_dispatch.h>
#include <aclnnop/aclnn_moe_finalize_routing.h>
#include <aclnnop/aclnn_moe_finalize_routing_v2.h>
#include <aclnnop/aclnn_moe_gating_top_k.h>
#include <aclnnop/aclnn_moe_gating_top_k_softmax.h>
#include <aclnnop/aclnn_moe_gating_top_k_softmax_v2.h>
#include <aclnnop/aclnn_moe_init_routing.h>
#include <aclnnop/aclnn_moe_init_routing_quant_v2.h>
#include <aclnnop/aclnn_moe_init_routing_v2.h>
#include <aclnnop/aclnn_moe_init_routing_v3.h>
#include <aclnnop/aclnn_moe_re_routing.h>
#include <aclnnop/aclnn_moe_token_permute.h>
#include <aclnnop/aclnn_moe_token_permute_grad.h>
#include <aclnnop/aclnn_moe_token_permute_with_routing_map.h>
#include <aclnnop/aclnn_moe_token_permute_with_routing_map_grad.h>
#include <aclnnop/aclnn_moe_token_unpermute.h>
#include <aclnnop/aclnn_moe_token_unpermute_grad.h>
#include <aclnnop/aclnn_moe_token_unpermute_with_ep.h>
#include <aclnnop/aclnn_moe_token_unpermute_with_ep_grad.h>
#include <aclnnop/aclnn_moe_token_unpermute_with_routing_map.h>
#include <aclnnop/aclnn_moe_token_unpermute_with_routing_map_grad.h>
#include <aclnnop/aclnn_moe_update_expert.h>
#include <aclnnop/aclnn_nsa_compress.h>
#include <aclnnop/aclnn_nsa_compress_attention.h>
#include <aclnnop/aclnn_nsa_compress_attention_infer.h>
#include <aclnnop/aclnn_nsa_compress_grad.h>
#include <aclnnop/aclnn_nsa_compress_with_cache.h>
#include <aclnnop/aclnn_nsa_selected_attention.h>
#include <aclnnop/aclnn_nsa_selected_attention_grad.h>
#include <aclnnop/aclnn_nsa_selected_attention_infer.h>
#include <aclnnop/aclnn_prompt_flash_attention_v3.h>
#include <aclnnop/aclnn_rope_with_sin_cos_cache.h>
#include <aclnnop/aclnn_rotary_position_embedding.h>
#include <aclnnop/aclnn_rotary_position_embedding_grad.h>
#include <securec.h>

#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <sstream>
#include <tuple>
#include <utility>

#include "../op_host/op_api/aclnn_all_gather_matmul.h"
#include "../op_host/op_api/aclnn_matmul_all_reduce.h"
#include "../op_host/op_api/aclnn_matmul_all_reduce_add_rms_norm.h"
#include "../op_host/op_api/aclnn_matmul_reduce_scatter.h"
#include "../op_host/op_api/aclnn_moe_distribute_combine_v2.h"
#include "../op_host/op_api/aclnn_moe_distribute_dispatch_v2.h"
#include "cann.hpp"

using std::string;

struct Descriptor {
    int type, format;
    size_t offset, bytes;
    Shape dims, strides;
};

struct Argument {
    // One of tensor, list, array, int, float, bool, text and group; with "scalar-" in front for an aclScalar.
    string kind, text;
    bool required = false;
    // Whether its tensors stand for null, and whether one with no axes and no memory would.
    bool is_unused = false, takes_scalar = false;
    std::vector<Descriptor> tensors;
    Shape numbers;
};

using Case = std::map<string, Argument>;

static std::vector<char> memory;
static char group[128];
static string subject;

// Makes the handles of one call, and destroys them straight after its first phase.
struct Handles {
    const Case& given;
    std::vector<std::function<void()>> destructors;

    ~Handles() {
        for (auto& destroy : destructors) destroy();
    }

    static aclTensor* create(const Descriptor& d) {
        return aclCreateTensor(d.dims.data(), d.dims.size(), aclDataType(d.type), d.strides.data(), 0,
                               aclFormat(d.format), d.dims.data(), d.dims.size(),
                               d.bytes ? &memory[d.offset] : nullptr);
    }

    template <class T>
    T* owned(T* handle, aclnnStatus (*destroy)(const T*)) {
        destructors.push_back([=] { destroy(handle); });
        return handle;
    }

    // A name ends in ! exactly if its pointer is not const.
    template <class T>
    T get(const string& marked) {
        using Bare = std::remove_const_t<std::remove_pointer_t<T>>;
        const auto found = given.find(marked.substr(0, marked.find_first_of("!?~")));
        require(found != given.end(), subject + " has " + marked);
        const Argument& it = found->second;
        const auto is = [&](const char* kind) {
            require(it.kind == kind, subject + ": " + marked + " takes a " + kind);
        };
        if constexpr (std::is_pointer_v<T>) {
            require(std::is_same_v<T, Bare*> == (marked.back() == '!'), subject + ": the const of " + marked);
            if (it.kind == "null") return nullptr;
        }
        if constexpr (std::is_same_v<Bare, aclTensor>) {
            return is("tensor"), owned(create(it.tensors[0]), aclDestroyTensor);
        } else if constexpr (std::is_same_v<Bare, aclTensorList>) {
            std::vector<aclTensor*> members;
            for (const Descriptor& member : it.tensors) members.push_back(create(member));
            return is("list"),
                   owned(aclCreateTensorList(members.data(), members.size()), aclDestroyTensorList);
        } else if constexpr (std::is_same_v<Bare, aclIntArray>) {
            return is("array"),
                   owned(aclCreateIntArray(it.numbers.data(), it.numbers.size()), aclDestroyIntArray);
        } else if constexpr (std::is_same_v<Bare, aclScalar>) {
            float number = std::stof(it.text);
            int32_t integer = int32_t(number);
            bool flag = number != 0;
            return owned(it.kind == "scalar-float" ? aclCreateScalar(&number, ACL_FLOAT)
                         : it.kind == "scalar-int" ? aclCreateScalar(&integer, ACL_INT32)
                                                   : aclCreateScalar(&flag, ACL_BOOL),
                         aclDestroyScalar);
        } else if constexpr (std::is_same_v<Bare, char>) {
            return it.kind == "group" ? group : (is("text"), const_cast<char*>(it.text.c_str()) + 1);
        } else if constexpr (std::is_floating_point_v<T>) {
            require(std::is_same_v<T, float> == (marked.back() == '~'), subject + ": the width of " + marked);
            return is("float"), T(std::stod(it.text));
        } else if constexpr (std::is_same_v<T, bool>) {
            return is("bool"), it.text == "1";
        } else {
            static_assert(std::is_same_v<T, int64_t>);
            return is("int"), std::stoll(it.text);
        }
    }
};

struct EntryPoint {
    std::vector<string> names;
    std::function<aclnnStatus(const Case&, uint64_t*, aclOpExecutor**)> plan;
    Launch launch;
};

template <class... Types, size_t... Places>
EntryPoint entry(aclnnStatus (*plan)(Types...), std::index_sequence<Places...>, Launch launch,
                 const string& list) {
    std::istringstream words(list);
    const std::vector<string> names{std::istream_iterator<string>(words), {}};
    require(names.size() == sizeof...(Places), "the number of parameters in " + list);
    const auto call = [=](const Case& given, uint64_t* size, aclOpExecutor** executor) {
        Handles handles{given, {}};
        return plan(handles.get<std::tuple_element_t<Places, std::tuple<Types...>>>(names[Places])..., size,
                    executor);
    };
    return {names, call, launch};
}

template <class... Types>
EntryPoint entry(aclnnStatus (*plan)(Types...), Launch launch, const string& list) {
    return entry(plan, std::make_index_sequence<sizeof...(Types) - 2>(), launch, list);
}

#include "cann_signatures.hpp"

// Both phases, with a workspace that is `short_by` too small. A refusal must say why, and name `cause`.
static aclnnStatus attempt(const EntryPoint& entry, const Case& given, const string& cause,
                           uint64_t short_by = 0) {
    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    aclnnStatus status = entry.plan(given, &size, &executor);
    if (status == ACL_SUCCESS) {
        if (size < short_by) return aclDestroyAclOpExecutor(executor), ACLNN_ERR_PARAM_INVALID;
        std::vector<char> workspace(size - short_by, '\xff');
        status = entry.launch(size ? workspace.data() : nullptr, size - short_by, executor, nullptr);
        if (status == ACL_SUCCESS) status = aclrtSynchronizeStream(nullptr);
    }
    const char* message = aclGetRecentErrMsg();
    const bool explained = message && string(message).find(cause) != string::npos;
    require(status == ACL_SUCCESS || explained,
            subject + " names " + cause + " in: " + (message ? message : ""));
    return status;
}

static void spoil(const EntryPoint& entry, const Case& given) {
    const std::vector<char> before = memory;
    require(attempt(entry, given, "workspace", 1) == ACLNN_ERR_PARAM_INVALID,
            subject + " refuses a short workspace");
    for (const string& marked : entry.names) {
        const string name = marked.substr(0, marked.find_first_of("!?~"));
        const Argument& argument = given.at(name);
        Case other = given;
        if (argument.required) {
            other[name].kind = "null";
            require(attempt(entry, other, name) == ACLNN_ERR_PARAM_NULLPTR,
                    subject + " refuses null for " + name);
        }
        if (argument.tensors.empty() || argument.is_unused) continue;
        // An empty mask stands for a template, whatever its dtype.
        if (name.find("attenMask") == 0 && argument.tensors[0].bytes == 0) continue;
        for (const int type : {ACL_COMPLEX64, ACL_INT16}) {
            other[name] = argument;
            other[name].tensors[0].type = type;
            if (type == ACL_INT16 && (subject == "aclnnAdd" || subject == "aclnnDistributeBarrier")) continue;
            require(attempt(entry, other, name) == ACLNN_ERR_PARAM_INVALID,
                    subject + " refuses a dtype for " + name);
        }
        const Descriptor& indices = argument.tensors[0];
        if (marked.back() != '?' || indices.bytes == 0) continue;
        std::fill_n(&memory[indices.offset], indices.bytes, '\xc3');
        require(attempt(entry, given, name) == ACLNN_ERR_PARAM_INVALID, subject + " refuses wild " + name);
        std::copy_n(&before[indices.offset], indices.bytes, &memory[indices.offset]);
    }
    require(memory == before, subject + " writes nothing when it refuses");

    // Programs upload floats into tensors of any type. Whatever comes of that, it is no crash and no fault of
    // ours.
    for (const auto& [name, argument] : given) {
        for (const Descriptor& tensor : argument.tensors) {
            for (size_t at = 0; at < tensor.bytes; ++at)
                memory[tensor.offset + at] = "\x9a\x99\xd9\x7f"[at % 4];
        }
    }
    const aclnnStatus status = attempt(entry, given, subject);
    require(status == ACL_SUCCESS || status == ACLNN_ERR_PARAM_INVALID, subject + " survives odd contents");
    memory = before;
}

// Changes one extent, rank, length or number at a time. That may be refused or not, but is no fault of ours.
static void vary(const EntryPoint& entry, const Case& given) {
    const std::vector<char> before = memory;
    for (const auto& [name, argument] : given) {
        std::vector<Argument> variants;
        const auto variant = [&, &argument = argument]() -> Argument& {
            return variants.emplace_back(argument);
        };
        for (const int64_t number : Shape{INT64_MIN, -1, 0, 1, 2, 3, 4, 5, 6, int64_t{1} << 40, INT64_MAX}) {
            if (argument.kind == "int" || argument.kind == "float") variant().text = std::to_string(number);
            if (!argument.numbers.empty()) variant().numbers.front() = number;
            if (!argument.numbers.empty()) variant().numbers.back() = number;
        }
        if (argument.kind == "bool") variant().text = argument.text == "1" ? "0" : "1";
        if (!argument.numbers.empty()) variant().numbers.pop_back(), variant().numbers.clear();
        if (argument.kind == "list" && !argument.tensors.empty())
            variant().tensors.pop_back(), variant().tensors.clear();
        if (argument.kind == "array" || !argument.tensors.empty()) variant().kind = "null";
        for (size_t axis = 0; !argument.tensors.empty() && axis < argument.tensors.back().dims.size();
             ++axis) {
            const int64_t extent = argument.tensors.back().dims[axis];
            for (const int64_t less : Shape{0, 1, extent / 2, extent - 1}) {
                if (less >= 0 && less < extent) variant().tensors.back().dims[axis] = less;
            }
            if (extent == 0) continue;
            Descriptor& lower = variant().tensors.back();
            lower.dims.erase(lower.dims.begin() + axis), lower.strides.erase(lower.strides.begin() + axis);
        }
        for (const int type : {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_INT8, ACL_INT32}) {
            if (argument.tensors.empty()) break;
            const size_t size = aclDataTypeSize(aclDataType(argument.tensors[0].type));
            if (aclDataTypeSize(aclDataType(type)) > size) continue;
            for (Descriptor& tensor : variant().tensors) tensor.type = type;
        }
        Case other = given;
        for (const Argument& changed : variants) {
            other[name] = changed;
            const aclnnStatus status = attempt(entry, other, subject + ": ");
            require(status == ACL_SUCCESS || status == ACLNN_ERR_PARAM_INVALID ||
                        status == ACLNN_ERR_PARAM_NULLPTR,
                    subject + " survives another " + name);
        }
    }
    memory = before;
}

// In place of each null, a tensor with no axes, no memory and a dtype that nothing takes gives the same
// bytes.
static void use_placeholders(const EntryPoint& entry, const Case& given) {
    const std::vector<char> before = memory;
    require(attempt(entry, given, "no fault") == ACL_SUCCESS, subject);
    const std::vector<char> results = std::exchange(memory, before);
    Case other = given;
    for (auto& [name, argument] : other) {
        if (argument.kind != "null" || !argument.takes_scalar) continue;
        argument.kind = "tensor";
        argument.tensors = {{ACL_COMPLEX64, ACL_FORMAT_ND, 0, 0, {}, {}}};
    }
    require(attempt(entry, other, "no fault") == ACL_SUCCESS && memory == results,
            subject + " takes placeholders");
}

static Shape read_numbers(std::istream& in) {
    size_t count;
    in >> count;
    Shape numbers(count);
    for (int64_t& number : numbers) in >> number;
    return numbers;
}

int main() {
    int32_t device = 0;
    HcclComm comm;
    require(
        HcclCommInitAll(1, &device, &comm) == HCCL_SUCCESS && HcclGetCommName(comm, group) == HCCL_SUCCESS,
        "a group");
    const auto entries = entry_points();
    std::map<string, int> calls;
    std::ifstream data("data.bin", std::ios::binary), cases("cases.txt");
    std::ofstream results("results.bin", std::ios::binary);
    for (size_t bytes, count; cases >> subject >> bytes >> count; ++calls[subject]) {
        memory.resize(bytes);
        data.read(memory.data(), std::streamsize(bytes));
        Case given;
        for (string name; count-- && cases >> name;) {
            Argument& it = given[name];
            size_t tensors;
            cases >> it.required >> it.is_unused >> it.takes_scalar >> it.kind >> it.text;
            it.numbers = read_numbers(cases);
            cases >> tensors;
            it.tensors.resize(tensors);
            for (Descriptor& d : it.tensors) {
                cases >> d.type >> d.format >> d.offset >> d.bytes;
                d.dims = read_numbers(cases);
                d.strides = read_numbers(cases);
            }
        }
        spoil(entries.at(subject), given);
        vary(entries.at(subject), given);
        use_placeholders(entries.at(subject), given);
        results.write(memory.data(), std::streamsize(bytes));
    }
    require(calls.size() == entries.size(), "every entry point has a case");
    std::printf("%zu entry points\n", calls.size());
    return HcclCommDestroy(comm);
}
