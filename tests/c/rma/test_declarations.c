/* src/rma/ibverbs.h against the real header, at compile time, and against the real library. */
#include "conformance.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "rma/fabric.h"

#define SAME_CONSTANT(name, value) _Static_assert((int)IBV_##name == (value), #name);
DN_IBV_CONSTANTS(SAME_CONSTANT)

#define FIELD(type, field) (((struct type *)NULL)->field)
#define MAPS(type, ours, theirs)                                                                   \
    _Static_assert(offsetof(struct dn_ibv_##type, ours) == offsetof(struct ibv_##type, theirs) &&  \
                       sizeof(__typeof__(FIELD(dn_ibv_##type, ours))) ==                           \
                           sizeof(__typeof__(FIELD(ibv_##type, theirs))),                          \
                   #type "." #ours);
#define SAME(type, field) MAPS(type, field, field)
#define SAME2(type, a, b) SAME(type, a) SAME(type, b)
#define SAME4(type, a, b, c, d) SAME2(type, a, b) SAME2(type, c, d)
#define SAME_SIZE(type)                                                                            \
    _Static_assert(sizeof(struct dn_ibv_##type) == sizeof(struct ibv_##type), #type);

/* clang-format off */
SAME_SIZE(device) SAME4(device, node_type, transport_type, name, dev_name)
SAME2(device, dev_path, ibdev_path)

SAME_SIZE(device_attr) SAME4(device_attr, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom)
SAME4(device_attr, max_res_rd_atom, max_qp_init_rd_atom, max_pkeys, local_ca_ack_delay)
SAME(device_attr, phys_port_cnt)

/* It has grown with the library's versions. */
_Static_assert(sizeof(struct dn_ibv_port_attr) >= sizeof(struct ibv_port_attr), "port_attr");
SAME4(port_attr, state, max_mtu, active_mtu, gid_tbl_len)
SAME4(port_attr, port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr)
SAME4(port_attr, pkey_tbl_len, lid, sm_lid, lmc)
SAME4(port_attr, max_vl_num, sm_sl, subnet_timeout, init_type_reply)
SAME4(port_attr, active_width, active_speed, phys_state, link_layer) SAME(port_attr, flags)

SAME_SIZE(gid_entry) SAME4(gid_entry, gid, gid_index, port_num, gid_type)
SAME(gid_entry, ndev_ifindex)

SAME_SIZE(sge) SAME2(sge, addr, length) SAME(sge, lkey)

SAME_SIZE(send_wr) SAME4(send_wr, wr_id, next, sg_list, num_sge)
SAME2(send_wr, opcode, send_flags) SAME(send_wr, imm_data)
MAPS(send_wr, remote_addr, wr.rdma.remote_addr) MAPS(send_wr, rkey, wr.rdma.rkey)

SAME_SIZE(recv_wr) SAME4(recv_wr, wr_id, next, sg_list, num_sge)

SAME_SIZE(wc) SAME4(wc, wr_id, status, opcode, vendor_err) SAME2(wc, byte_len, imm_data)

SAME(context, device)
#define SAME_OP(result, name, parameters) MAPS(context, name, ops.name)
DN_IBV_OPS(SAME_OP, DN_IBV_STRUCT)

SAME4(mr, context, pd, addr, length) SAME2(mr, handle, lkey) SAME(mr, rkey)
SAME2(comp_channel, context, fd)
SAME2(qp, handle, qp_num)

SAME_SIZE(qp_cap) SAME4(qp_cap, max_send_wr, max_recv_wr, max_send_sge, max_recv_sge)
SAME(qp_cap, max_inline_data)

SAME_SIZE(qp_init_attr) SAME4(qp_init_attr, qp_context, send_cq, recv_cq, srq)
SAME2(qp_init_attr, cap, qp_type) SAME(qp_init_attr, sq_sig_all)

SAME_SIZE(global_route) SAME4(global_route, dgid, flow_label, sgid_index, hop_limit)
SAME(global_route, traffic_class)

SAME_SIZE(ah_attr) SAME4(ah_attr, grh, dlid, sl, src_path_bits)
SAME2(ah_attr, static_rate, is_global) SAME(ah_attr, port_num)

SAME_SIZE(qp_attr) SAME4(qp_attr, qp_state, cur_qp_state, path_mtu, path_mig_state)
SAME4(qp_attr, qkey, rq_psn, sq_psn, dest_qp_num)
SAME4(qp_attr, qp_access_flags, cap, ah_attr, alt_ah_attr)
SAME4(qp_attr, pkey_index, alt_pkey_index, en_sqd_async_notify, sq_draining)
SAME4(qp_attr, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num)
SAME4(qp_attr, timeout, retry_cnt, rnr_retry, alt_port_num)
SAME2(qp_attr, alt_timeout, rate_limit)
/* clang-format on */

#define REAL_STRUCT(name) struct ibv_##name
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define SAME_OP_TYPE(result, name, parameters)                                                     \
    _Static_assert(__builtin_types_compatible_p(__typeof__(FIELD(ibv_context_ops, name)),          \
                                                result(*) parameters),                             \
                   #name);

#define OUR_OP_TYPE(result, name, parameters)                                                      \
    _Static_assert(__builtin_types_compatible_p(__typeof__(FIELD(dn_ibv_context, name)),           \
                                                result(*) parameters),                             \
                   #name);
#define SAME_FUNCTION(result, name, parameters, version)                                           \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&(name)), result(*) parameters), #name);
    /* NOLINTEND(bugprone-macro-parentheses) */
    DN_IBV_OPS(SAME_OP_TYPE, REAL_STRUCT) DN_IBV_OPS(OUR_OP_TYPE, DN_IBV_STRUCT)

/* The library's own ibv_query_port gives the structure another name. */
#define ibv_port_attr _compat_ibv_port_attr
        DN_IBV_REQUIRED(SAME_FUNCTION, REAL_STRUCT) DN_IBV_OPTIONAL(SAME_FUNCTION, REAL_STRUCT)

            static void the_real_library_has_every_symbol_and_gives_a_clear_verdict(void **state) {
    (void)state;
    unsetenv("DANAUS_RDMA_DISABLE_IBVERBS");
    assert_null(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
    dn_fabric *fabric = dn_fabric_open();
#define RESOLVED(result, name, parameters, version) assert_non_null(fabric->verbs.name);
    DN_IBV_REQUIRED(RESOLVED, DN_IBV_STRUCT)
    DN_IBV_OPTIONAL(RESOLVED, DN_IBV_STRUCT)
    assert_true(!fabric->flaw != !dn_fabric_choose(fabric, NULL, -1, 0));
    dn_fabric_free(fabric);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_real_library_has_every_symbol_and_gives_a_clear_verdict),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
