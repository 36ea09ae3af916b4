#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/body.h"
#include "link/shm.h"

/* A record is its kind, then a head and a body; a head and a loan; or a loan alone. */
typedef enum record_kind { INLINE, LENT, LENT_EXCLUSIVE, RETURNED } record_kind;
enum { KIND_BYTES = sizeof(uint64_t), BODY_OFFSET = KIND_BYTES + DN_HEAD_BYTES };

typedef struct loan {
    uint64_t id;
    uint64_t body_size;
} loan;

/* A record that is waiting for room. */
typedef struct parcel {
    dn_list entry;
    dn_bulk *bulk;
    uint64_t key;
    bool urgent;
    size_t size;
    uint8_t record[];
} parcel;

void dn_shm_poke(dn_shm_link *link) {
    uint32_t heard = atomic_load(&link->area->pokes_heard[!link->side]);
    if (link->poked && link->poked_at == heard)
        return;
    link->poked = true;
    link->poked_at = heard;
    /* A failure means that the peer has enough to read already, or is gone. */
    dn_local_send(link->socket.fd, &(char){DN_SHM_POKE}, 1, NULL, 0);
}

void dn_shm_hurry(dn_link *base) {
    dn_shm_link *link = dn_shm_link_of(base);
    if (atomic_load(&link->out.ring->tail) != link->out.head)
        dn_shm_poke(link);
}

static void announce(dn_shm_link *link, uint64_t key, bool urgent) {
    dn_bell *bell = link->bell;
    if (!bell) {
        link->uncounted |= (key & DN_KEY_COUNTED) != 0;
        return;
    }
    dn_bell_mark(bell, link->peer_slot);
    if (key && dn_bell_count_down(bell, key)) {
        dn_bell_ring(bell, dn_class_of(key), &link->memo);
        urgent |= (atomic_load(&bell->loop_classes) & dn_class_of(key)) != 0;
    }
    if (urgent)
        dn_shm_poke(link);
}

/* Room in the ring, once the descriptor has gone ahead. */
static uint8_t *reserve(dn_shm_link *link, size_t size, dn_bulk *bulk) {
    uint8_t *record = dn_ring_reserve(&link->out, size);
    if (!record) {
        dn_shm_poke(link);
        return NULL;
    }
    if (!bulk)
        return record;
    if (dn_local_send(link->socket.fd, &(char){DN_SHM_DESCRIPTOR}, 1, &bulk->fd, 1) < 0) {
        dn_shm_retry_soon(link->shm);
        return NULL;
    }
    bulk->loans++;
    return record;
}

static void write_record(uint8_t *record, record_kind kind, const dn_packet *packet,
                         uint64_t loan_id) {
    memcpy(record, &(uint64_t){kind}, KIND_BYTES);
    if (packet->head)
        memcpy(record + KIND_BYTES, packet->head, DN_HEAD_BYTES);
    if (kind == INLINE && packet->body)
        memcpy(record + BODY_OFFSET, packet->body, packet->body_size);
    else if (kind == INLINE)
        dn_body_write(record + BODY_OFFSET, packet->parts, packet->part_count);
    else
        memcpy(record + BODY_OFFSET, &(loan){loan_id, packet->body_size}, sizeof(loan));
}

static void send_record(dn_shm_link *link, record_kind kind, const dn_packet *packet,
                        uint64_t loan_id) {
    size_t size = BODY_OFFSET + (kind == INLINE ? packet->body_size : sizeof(loan));
    if (!dn_list_is_empty(&link->backlog))
        dn_shm_flush(link);
    uint8_t *record = dn_list_is_empty(&link->backlog) ? reserve(link, size, packet->bulk) : NULL;
    if (record) {
        write_record(record, kind, packet, loan_id);
        dn_ring_commit(&link->out, size);
        announce(link, packet->key, packet->urgent);
        return;
    }
    parcel *later = dn_alloc(1, sizeof *later + size);
    *later =
        (parcel){.bulk = packet->bulk, .key = packet->key, .urgent = packet->urgent, .size = size};
    write_record(later->record, kind, packet, loan_id);
    if (later->bulk)
        later->bulk->holds++;
    if (dn_list_is_empty(&link->backlog))
        dn_list_append(&link->shm->backlogged, &link->backlog_entry);
    dn_list_append(&link->backlog, &later->entry);
}

void dn_shm_send(dn_link *link, const dn_packet *packet) {
    record_kind kind = !packet->bulk ? INLINE : packet->exclusive ? LENT_EXCLUSIVE : LENT;
    send_record(dn_shm_link_of(link), kind, packet, packet->bulk ? packet->bulk->id : 0);
}

void dn_shm_release(dn_transport *transport, dn_link *link, dn_view *view) {
    uint64_t id = view->id;
    if (dn_view_close(((dn_shm *)transport)->station.pool, view) && link)
        send_record(dn_shm_link_of(link), RETURNED, &(dn_packet){0}, id);
}

static void free_parcel(parcel *done) {
    if (done->bulk)
        done->bulk->holds--;
    dn_list_remove(&done->entry);
    free(done);
}

void dn_shm_flush(dn_shm_link *link) {
    DN_EACH (entry, &link->backlog) {
        parcel *next = DN_CONTAINER(entry, parcel, entry);
        uint8_t *record = reserve(link, next->size, next->bulk);
        if (!record)
            return;
        memcpy(record, next->record, next->size);
        dn_ring_commit(&link->out, next->size);
        announce(link, next->key, next->urgent);
        free_parcel(next);
    }
    dn_list_remove(&link->backlog_entry);
}

void dn_shm_drop_backlog(dn_shm_link *link) {
    DN_EACH (entry, &link->backlog)
        free_parcel(DN_CONTAINER(entry, parcel, entry));
    dn_list_remove(&link->backlog_entry);
}

int dn_shm_take_descriptor(dn_shm_link *link) {
    int fd = -1;
    if (link->descriptors.size) {
        memcpy(&fd, link->descriptors.data, sizeof fd);
        dn_buffer_consume(&link->descriptors, sizeof fd);
    }
    return fd;
}

static void borrow(dn_shm_link *link, const loan *lent, bool exclusive, dn_arrival *arrival) {
    const dn_station *station = &link->shm->station;
    if (!link->descriptors.size) {
        dn_shm_listen_to(link);
        dn_loop_wake(station->loop); /* for the pokes that this took from it */
    }
    int fd = dn_shm_take_descriptor(link);
    dn_view *view =
        dn_view_open(station->pool, link->base.peer, lent->id, exclusive, fd, lent->body_size);
    if (fd >= 0)
        close(fd);
    arrival->view = view;
    arrival->body = view ? view->memory.data : NULL;
    arrival->body_size = lent->body_size;
}

static bool read_record(void *context, const uint8_t *record, size_t size) {
    dn_shm_link *link = context;
    const dn_station *station = &link->shm->station;
    uint64_t kind;
    if (size < BODY_OFFSET)
        return false;
    memcpy(&kind, record, KIND_BYTES);
    dn_arrival arrival = {
        .head = record + KIND_BYTES, .body = record + BODY_OFFSET, .body_size = size - BODY_OFFSET};
    if (kind != INLINE) {
        loan lent;
        if (kind > RETURNED || arrival.body_size != sizeof lent)
            return false;
        memcpy(&lent, arrival.body, sizeof lent);
        if (kind == RETURNED) {
            dn_bulk_return(station->pool, lent.id);
            return true;
        }
        borrow(link, &lent, kind == LENT_EXCLUSIVE, &arrival);
    }
    return station->events->arrived(station->context, &link->base, &arrival);
}

void dn_shm_drain(dn_shm_link *link) {
    if (link->broken)
        return;
    if (!dn_ring_read(&link->in, read_record, link))
        dn_shm_break(link);
    else if (dn_ring_take_request(&link->in))
        dn_shm_poke(link);
}
