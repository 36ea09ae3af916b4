/* A collective on a GPU's memory, as a series of the host's own on pinned buffers.
 *
 * While the host works on one chunk, the device sends the next and takes back the one before. Each
 * element meets the same kernels as on the host, so the bits and the checks are the same. */
#include "base/memory.h"
#include "collective/route.h"
#include "device/ferry.h"

enum {
    MOST_ARRAYS = DN_MAX_MEMBERS * 2,
    /* Whole blocks of the 8-bit all-reduce, in any type. */
    CHUNK_UNIT = 2048,
};

/* An array, which has a place in each slot. */
typedef struct lane {
    dn_span array;
    size_t widening; /* its bytes for each of the others', as a residual is always fp32 */
    bool read;
} lane;

typedef struct pipeline {
    dn_route *route;
    dn_ferry *ferry;
    lane lanes[MOST_ARRAYS];
    size_t count;
    size_t stride;
    size_t chunk_size;
    size_t chunks;
} pipeline;

static void add_lane(pipeline *line, dn_span array, size_t widening, bool read) {
    line->lanes[line->count++] = (lane){array, widening, read};
}

/* From the cards, since all members must cut alike, whatever arrays each one has. */
static void plan(pipeline *line) {
    const dn_operation *operation = line->route->operation;
    const dn_roster *roster = &line->route->channel->roster;
    bool quantized = operation->kind == DN_ALLREDUCE_QUANTIZED;
    size_t widening = quantized ? sizeof(float) / dn_dtype_size(operation->dtype) : 1;
    bool is_root = operation->kind == DN_BROADCAST && operation->peer == roster->rank;
    for (size_t i = 0; i < operation->input_count; i++)
        add_lane(line, operation->inputs[i], 1, true);
    for (size_t i = 0; i < operation->output_count; i++)
        add_lane(line, operation->outputs[i], 1, is_root);
    size_t residual_size = operation->outputs[0].size * widening;
    if (operation->residual)
        add_lane(line, (dn_span){(void *)operation->residual, residual_size}, widening, true);
    if (operation->next_residual)
        add_lane(line, (dn_span){operation->next_residual, residual_size}, widening, false);

    uint64_t arrays = 1, longest = 1;
    for (size_t member = 0; member < roster->size; member++) {
        arrays = DN_MAX(arrays, line->route->cards[member].arrays);
        longest = DN_MAX(longest, line->route->cards[member].longest);
    }
    line->stride = DN_FERRY_SLOT_SIZE / DN_MIN(arrays, MOST_ARRAYS) / CHUNK_UNIT * CHUNK_UNIT;
    line->chunk_size = line->stride / widening;
    line->chunks = (longest - 1) / line->chunk_size + 1;
}

static size_t start_of(const pipeline *line, const lane *its, size_t chunk) {
    return DN_MIN(chunk * line->chunk_size * its->widening, its->array.size);
}

static dn_span pinned_part(const pipeline *line, size_t index, size_t chunk) {
    const lane *its = &line->lanes[index];
    return (dn_span){dn_ferry_slot(line->ferry, chunk) + index * line->stride,
                     start_of(line, its, chunk + 1) - start_of(line, its, chunk)};
}

static danaus_status carry(const pipeline *line, size_t chunk, bool down) {
    const dn_ferry_way *way = down ? &line->ferry->down : &line->ferry->up;
    danaus_status status = DANAUS_OK;
    for (size_t i = 0; !status && i < line->count; i++) {
        const lane *its = &line->lanes[i];
        dn_span host = pinned_part(line, i, chunk);
        if (its->read != down || !host.size)
            continue;
        void *device = (char *)its->array.data + start_of(line, its, chunk);
        status = dn_ferry_copy(line->ferry, way, down ? host.data : device,
                               down ? device : host.data, host.size);
    }
    return status ? status : dn_ferry_mark(line->ferry, way, chunk);
}

static danaus_status run_chunk(const pipeline *line, size_t chunk) {
    dn_operation *whole = line->route->operation;
    dn_span spans[MOST_ARRAYS];
    for (size_t i = 0; i < line->count; i++)
        spans[i] = pinned_part(line, i, chunk);
    const dn_span *residuals = spans + whole->input_count + whole->output_count;
    dn_operation part = {
        .kind = whole->kind,
        .inputs = spans,
        .input_count = whole->input_count,
        .outputs = spans + whole->input_count,
        .output_count = whole->output_count,
        .dtype = whole->dtype,
        .reduction = whole->reduction,
        .scale = whole->scale,
        .weight = whole->weight,
        .leaves = whole->leaves,
        .subtrees = whole->subtrees,
        .residual = whole->residual ? residuals[0].data : NULL,
        .next_residual = whole->next_residual ? residuals[whole->residual != NULL].data : NULL,
        .peer = whole->peer,
    };
    danaus_status status = dn_route_on_host(line->route, &part);
    whole->outcome.finite &= part.outcome.finite;
    whole->outcome.nonfinite |= part.outcome.nonfinite;
    return status;
}

static danaus_status flow(const pipeline *line) {
    const dn_ferry *ferry = line->ferry;
    danaus_status status = carry(line, 0, true);
    for (size_t chunk = 0; !status && chunk < line->chunks; chunk++) {
        if (chunk + 1 < line->chunks)
            status = carry(line, chunk + 1, true);
        status = status ? status : dn_ferry_await(ferry, &ferry->down, chunk);
        status = status ? status : dn_ferry_await(ferry, &ferry->up, chunk);
        status = status ? status : run_chunk(line, chunk);
        status = status ? status : carry(line, chunk, false);
    }
    return status;
}

danaus_status dn_run_staged(dn_route *route) {
    pipeline line = {.route = route};
    plan(&line);
    danaus_status status = dn_ferry_borrow(route->ops, route->device, &line.ferry);
    return status ? status : dn_ferry_return(line.ferry, flow(&line));
}
