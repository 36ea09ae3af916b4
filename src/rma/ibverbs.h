/* The part of libibverbs' ABI that we use, declared here so that building needs no RDMA package.
 * tests/c/rma/test_declarations.c checks all of it against the real header.
 *
 * Objects that the library allocates are declared only as far as we read them. */
#ifndef DN_RMA_IBVERBS_H
#define DN_RMA_IBVERBS_H

#include <stddef.h>
#include <stdint.h>

#define DN_IBV_CONSTANTS(X)                                                                        \
    X(ACCESS_LOCAL_WRITE, 1)                                                                       \
    X(ACCESS_REMOTE_WRITE, 2)                                                                      \
    X(ACCESS_REMOTE_READ, 4)                                                                       \
    X(FORK_UNNEEDED, 2)                                                                            \
    X(GID_TYPE_ROCE_V2, 2)                                                                         \
    X(LINK_LAYER_ETHERNET, 2)                                                                      \
    X(PORT_ACTIVE, 4)                                                                              \
    X(QPS_INIT, 1)                                                                                 \
    X(QPS_RTR, 2)                                                                                  \
    X(QPS_RTS, 3)                                                                                  \
    X(QPT_RC, 2)                                                                                   \
    X(QP_STATE, 1 << 0)                                                                            \
    X(QP_ACCESS_FLAGS, 1 << 3)                                                                     \
    X(QP_PKEY_INDEX, 1 << 4)                                                                       \
    X(QP_PORT, 1 << 5)                                                                             \
    X(QP_AV, 1 << 7)                                                                               \
    X(QP_PATH_MTU, 1 << 8)                                                                         \
    X(QP_TIMEOUT, 1 << 9)                                                                          \
    X(QP_RETRY_CNT, 1 << 10)                                                                       \
    X(QP_RNR_RETRY, 1 << 11)                                                                       \
    X(QP_RQ_PSN, 1 << 12)                                                                          \
    X(QP_MAX_QP_RD_ATOMIC, 1 << 13)                                                                \
    X(QP_MIN_RNR_TIMER, 1 << 15)                                                                   \
    X(QP_SQ_PSN, 1 << 16)                                                                          \
    X(QP_MAX_DEST_RD_ATOMIC, 1 << 17)                                                              \
    X(QP_DEST_QPN, 1 << 20)                                                                        \
    X(SEND_SIGNALED, 2)                                                                            \
    X(WC_SUCCESS, 0)                                                                               \
    X(WC_RECV, 1 << 7)                                                                             \
    X(WR_RDMA_WRITE, 0)                                                                            \
    X(WR_SEND, 2)                                                                                  \
    X(WR_RDMA_READ, 4)

#define DN_IBV_ENUMERATOR(name, value) DN_IBV_##name = (value),
enum { DN_IBV_CONSTANTS(DN_IBV_ENUMERATOR) };

struct dn_ibv_pd;
struct dn_ibv_cq;
struct dn_ibv_qp;

struct dn_ibv_device {
    void *unused[2];
    int node_type, transport_type;
    char name[64], dev_name[64], dev_path[256], ibdev_path[256];
};

struct dn_ibv_device_attr {
    uint64_t before[17];
    int max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom;
    int between[16];
    uint16_t max_pkeys;
    uint8_t local_ca_ack_delay, phys_port_cnt;
};

struct dn_ibv_port_attr {
    unsigned state, max_mtu, active_mtu;
    int gid_tbl_len;
    uint32_t port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr;
    uint16_t pkey_tbl_len, lid, sm_lid;
    uint8_t lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width, active_speed;
    uint8_t phys_state, link_layer, flags;
    uint32_t room_to_grow[8];
};

struct dn_ibv_gid_entry {
    _Alignas(8) uint8_t gid[16];
    uint32_t gid_index, port_num, gid_type, ndev_ifindex;
};

struct dn_ibv_sge {
    uint64_t addr;
    uint32_t length, lkey;
};

struct dn_ibv_send_wr {
    uint64_t wr_id;
    struct dn_ibv_send_wr *next;
    struct dn_ibv_sge *sg_list;
    int num_sge;
    unsigned opcode, send_flags;
    uint32_t imm_data;
    uint64_t remote_addr;
    uint32_t rkey;
    uint64_t unused[9];
};

struct dn_ibv_recv_wr {
    uint64_t wr_id;
    struct dn_ibv_recv_wr *next;
    struct dn_ibv_sge *sg_list;
    int num_sge;
};

struct dn_ibv_wc {
    uint64_t wr_id;
    unsigned status, opcode;
    uint32_t vendor_err, byte_len, imm_data;
    uint32_t unused[5];
};

/* The real header's inline functions call through this table. */
#define DN_IBV_OPS(X, S)                                                                           \
    X(int, poll_cq, (S(cq) *, int, S(wc) *))                                                       \
    X(int, req_notify_cq, (S(cq) *, int))                                                          \
    X(int, post_send, (S(qp) *, S(send_wr) *, S(send_wr) **))                                      \
    X(int, post_recv, (S(qp) *, S(recv_wr) *, S(recv_wr) **))

struct dn_ibv_context {
    struct dn_ibv_device *device;
    void *before[11];
    int (*poll_cq)(struct dn_ibv_cq *, int, struct dn_ibv_wc *);
    int (*req_notify_cq)(struct dn_ibv_cq *, int);
    void *between[12];
    int (*post_send)(struct dn_ibv_qp *, struct dn_ibv_send_wr *, struct dn_ibv_send_wr **);
    int (*post_recv)(struct dn_ibv_qp *, struct dn_ibv_recv_wr *, struct dn_ibv_recv_wr **);
};

struct dn_ibv_mr {
    void *context, *pd, *addr;
    size_t length;
    uint32_t handle, lkey, rkey;
};

struct dn_ibv_comp_channel {
    void *context;
    int fd;
};

struct dn_ibv_qp {
    void *unused[6];
    uint32_t handle, qp_num;
};

struct dn_ibv_qp_cap {
    uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
};

struct dn_ibv_qp_init_attr {
    void *qp_context;
    struct dn_ibv_cq *send_cq, *recv_cq;
    void *srq;
    struct dn_ibv_qp_cap cap;
    unsigned qp_type;
    int sq_sig_all;
};

struct dn_ibv_global_route {
    _Alignas(8) uint8_t dgid[16];
    uint32_t flow_label;
    uint8_t sgid_index, hop_limit, traffic_class;
};

struct dn_ibv_ah_attr {
    struct dn_ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

struct dn_ibv_qp_attr {
    unsigned qp_state, cur_qp_state, path_mtu, path_mig_state;
    uint32_t qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags;
    struct dn_ibv_qp_cap cap;
    struct dn_ibv_ah_attr ah_attr, alt_ah_attr;
    uint16_t pkey_index, alt_pkey_index;
    uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer;
    uint8_t port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
    uint32_t rate_limit;
};

/* X(result, name, parameters, version). S(name) spells a structure. */
#define DN_IBV_REQUIRED(X, S)                                                                      \
    X(S(device) **, ibv_get_device_list, (int *), "1.1")                                           \
    X(void, ibv_free_device_list, (S(device) **), "1.1")                                           \
    X(S(context) *, ibv_open_device, (S(device) *), "1.1")                                         \
    X(int, ibv_close_device, (S(context) *), "1.1")                                                \
    X(int, ibv_query_device, (S(context) *, S(device_attr) *), "1.1")                              \
    X(int, ibv_query_port, (S(context) *, uint8_t, S(port_attr) *), "1.1")                         \
    X(int, _ibv_query_gid_ex,                                                                      \
      (S(context) *, uint32_t, uint32_t, S(gid_entry) *, uint32_t, size_t), "1.11")                \
    X(int, ibv_fork_init, (void), "1.1")                                                           \
    X(S(pd) *, ibv_alloc_pd, (S(context) *), "1.1")                                                \
    X(int, ibv_dealloc_pd, (S(pd) *), "1.1")                                                       \
    X(S(mr) *, ibv_reg_mr_iova2, (S(pd) *, void *, size_t, uint64_t, unsigned), "1.8")             \
    X(int, ibv_dereg_mr, (S(mr) *), "1.1")                                                         \
    X(S(comp_channel) *, ibv_create_comp_channel, (S(context) *), "1.0")                           \
    X(int, ibv_destroy_comp_channel, (S(comp_channel) *), "1.0")                                   \
    X(S(cq) *, ibv_create_cq, (S(context) *, int, void *, S(comp_channel) *, int), "1.1")          \
    X(int, ibv_destroy_cq, (S(cq) *), "1.1")                                                       \
    X(int, ibv_get_cq_event, (S(comp_channel) *, S(cq) **, void **), "1.1")                        \
    X(void, ibv_ack_cq_events, (S(cq) *, unsigned), "1.1")                                         \
    X(S(qp) *, ibv_create_qp, (S(pd) *, S(qp_init_attr) *), "1.1")                                 \
    X(int, ibv_modify_qp, (S(qp) *, S(qp_attr) *, int), "1.1")                                     \
    X(int, ibv_destroy_qp, (S(qp) *), "1.1")                                                       \
    X(const char *, ibv_wc_status_str, (unsigned), "1.1")

#define DN_IBV_OPTIONAL(X, S)                                                                      \
    X(S(mr) *, ibv_reg_dmabuf_mr, (S(pd) *, uint64_t, size_t, uint64_t, int, int), "1.12")         \
    X(unsigned, ibv_is_fork_initialized, (void), "1.13")

#define DN_IBV_STRUCT(name) struct dn_ibv_##name
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DN_IBV_POINTER(result, name, parameters, version) result(*name) parameters;

typedef struct dn_ibverbs {
    DN_IBV_REQUIRED(DN_IBV_POINTER, DN_IBV_STRUCT)
    DN_IBV_OPTIONAL(DN_IBV_POINTER, DN_IBV_STRUCT)
} dn_ibverbs;

#endif /* DN_RMA_IBVERBS_H */
