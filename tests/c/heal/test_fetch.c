#include "bed.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "heal/checksum.h"
#include "heal/fetch.h"

enum { DONORS = 3, KEY = 7, PARTS = 4, BYTES = 6 * DN_PARCEL_CHUNK + 12 };

typedef struct bed {
    pair donors[DONORS];
    dn_rma_reader *readers[DONORS];
    unsigned char sent[BYTES], got[BYTES];
    dn_part from[PARTS], into[PARTS];
    dn_fetch *fetch;
    size_t descriptors;
} bed;

static int set_up(void **state) {
    static const size_t sizes[PARTS] = {5 * DN_PARCEL_CHUNK + 1, 0, 11, DN_PARCEL_CHUNK};
    bed *all = *state = dn_alloc(1, sizeof *all);
    all->descriptors = open_descriptors();
    uint64_t seed = 1;
    for (size_t i = 0; i < BYTES; i++)
        all->sent[i] = (unsigned char)dn_random_next(&seed);
    for (size_t i = 0, at = 0; i < PARTS; at += sizes[i++]) {
        all->from[i] = (dn_part){all->sent + at, sizes[i]};
        all->into[i] = (dn_part){all->got + at, sizes[i]};
    }
    for (size_t i = 0; i < DONORS; i++) {
        all->donors[i] = pair_start();
        all->readers[i] = all->donors[i].reader;
    }
    return 0;
}

static int tear_down(void **state) {
    bed *all = *state;
    if (all->fetch)
        dn_fetch_free(all->fetch);
    for (size_t i = 0; i < DONORS; i++)
        pair_free(all->donors[i]);
    int leaked = open_descriptors() != all->descriptors;
    free(all);
    return leaked;
}

static dn_rma_region pack(const bed *all) {
    dn_rma_region region;
    assert_int_equal(dn_parcel_pack(all->from, PARTS, &region), DANAUS_OK);
    return region;
}

static void publish(const bed *all, size_t donor, dn_rma_region region) {
    assert_int_equal(dn_rma_publish(all->donors[donor].owner, KEY, region), DANAUS_OK);
}

static void open_fetch(bed *all) {
    assert_int_equal(dn_fetch_open(&all->fetch, all->readers, DONORS, KEY, patiently()), DANAUS_OK);
}

static void publish_all_and_open(bed *all) {
    for (size_t i = 0; i < DONORS; i++)
        publish(all, i, pack(all));
    open_fetch(all);
}

static void finish(bed *all, double rate) {
    assert_int_equal(dn_fetch_start(all->fetch, all->into, PARTS, rate), DANAUS_OK);
    assert_int_equal(dn_fetch_wait(all->fetch, patiently()), DANAUS_OK);
    assert_true(memcmp(all->got, all->sent, BYTES) == 0);
    uint64_t total = 0;
    for (size_t i = 0; i < DONORS; i++)
        total += dn_fetch_bytes_from(all->fetch, i);
    assert_int_equal(total, BYTES);
}

static void every_donor_sends_a_share(void **state) {
    bed *all = *state;
    publish_all_and_open(all);
    finish(all, 0);
    for (size_t i = 0; i < DONORS; i++)
        assert_true(dn_fetch_bytes_from(all->fetch, i) > 0);
    assert_string_equal(dn_rma_transport(all->readers[0]), transport());
}

static void many_small_parts_land_each_in_its_place(void **state) {
    bed *all = *state;
    enum { MANY = 1500, STRIDE = 1000 };
    dn_part from[MANY], into[MANY];
    for (size_t i = 0; i < MANY; i++) {
        from[i] = (dn_part){all->sent + (MANY - 1 - i) * STRIDE, i % STRIDE};
        into[i] = (dn_part){all->got + (MANY - 1 - i) * STRIDE, i % STRIDE};
        memset((char *)from[i].data + from[i].size, 0, STRIDE - from[i].size);
    }
    for (size_t i = 0; i < DONORS; i++) {
        dn_rma_region region;
        assert_int_equal(dn_parcel_pack(from, MANY, &region), DANAUS_OK);
        publish(all, i, region);
    }
    open_fetch(all);
    dn_rma_owner_stop(all->donors[1].owner);
    assert_int_equal(dn_fetch_start(all->fetch, into, MANY, 0), DANAUS_OK);
    assert_int_equal(dn_fetch_wait(all->fetch, patiently()), DANAUS_OK);
    assert_true(memcmp(all->got, all->sent, MANY * STRIDE) == 0);
}

static void the_others_send_the_chunks_of_a_donor_that_dies(void **state) {
    bed *all = *state;
    publish_all_and_open(all);
    dn_rma_owner_stop(all->donors[0].owner);
    dn_rma_owner_stop(all->donors[2].owner);
    finish(all, 0);
    assert_int_equal(dn_fetch_bytes_from(all->fetch, 1), BYTES);
}

static void with_every_donor_dead_it_fails(void **state) {
    bed *all = *state;
    publish_all_and_open(all);
    for (size_t i = 0; i < DONORS; i++)
        dn_rma_owner_stop(all->donors[i].owner);
    assert_int_equal(dn_fetch_start(all->fetch, all->into, PARTS, 0), DANAUS_OK);
    assert_int_equal(dn_fetch_wait(all->fetch, patiently()), DANAUS_EPEER);
}

static void a_damaged_chunk_comes_again_from_another(void **state) {
    bed *all = *state;
    dn_rma_region damaged = pack(all);
    unsigned char wrong = all->sent[0] ^ 1;
    size_t first_byte = (size_t)lseek(damaged.fd, 0, SEEK_END) - BYTES;
    assert_int_equal(dn_rma_region_write(damaged, first_byte, &wrong, 1), DANAUS_OK);
    publish(all, 0, damaged);
    publish(all, 1, pack(all));
    publish(all, 2, pack(all));
    open_fetch(all);
    finish(all, 0);
    assert_int_equal(dn_fetch_bytes_from(all->fetch, 0), 0);
}

static void a_donor_whose_state_differs_is_outvoted(void **state) {
    bed *all = *state;
    all->sent[BYTES - 1] ^= 1;
    publish(all, 0, pack(all));
    all->sent[BYTES - 1] ^= 1;
    publish(all, 1, pack(all));
    publish(all, 2, pack(all));
    open_fetch(all);
    finish(all, 0);
    assert_int_equal(dn_fetch_bytes_from(all->fetch, 0), 0);
}

static void it_waits_for_a_late_donor_but_not_for_one_that_is_past(void **state) {
    bed *all = *state;
    publish(all, 0, pack(all));
    dn_rma_advance(all->donors[1].owner, KEY + 1);
    assert_int_equal(dn_fetch_open(&all->fetch, all->readers, DONORS, KEY, 0), DANAUS_ETIMEDOUT);
    publish(all, 2, pack(all));
    open_fetch(all);
    finish(all, 0);
    assert_true(dn_fetch_bytes_from(all->fetch, 2) > 0);
}

static void a_rate_limits_all_donors_together(void **state) {
    bed *all = *state;
    publish_all_and_open(all);
    uint64_t started_ns = dn_now_ns();
    finish(all, BYTES * 10.0);
    assert_true(dn_now_ns() - started_ns > 99 * DN_MILLISECOND);
}

static void a_slow_fetch_can_be_cancelled(void **state) {
    bed *all = *state;
    publish_all_and_open(all);
    assert_int_equal(dn_fetch_start(all->fetch, all->into, PARTS, 1e-300), DANAUS_OK);
    assert_int_equal(dn_fetch_wait(all->fetch, 0), DANAUS_ETIMEDOUT);
}

static void parts_of_other_sizes_are_refused(void **state) {
    bed *all = *state;
    publish_all_and_open(all);
    assert_int_equal(dn_fetch_start(all->fetch, all->into, PARTS - 1, 0), DANAUS_EINVAL);
    all->into[2].size--;
    assert_int_equal(dn_fetch_start(all->fetch, all->into, PARTS, 0), DANAUS_EINVAL);
}

static danaus_status read_manifest_of(pair donor, uint64_t key, const void *data, size_t size) {
    publish_bytes(donor.owner, key, data, size);
    assert_int_equal(dn_rma_pin(donor.reader, key), DANAUS_OK);
    dn_rma_advance(donor.owner, key);
    dn_fetch *fetch;
    danaus_status status = dn_fetch_open(&fetch, &donor.reader, 1, key, patiently());
    if (!status)
        dn_fetch_free(fetch);
    return status;
}

static void every_damage_to_a_manifest_is_found(void **state) {
    bed *all = *state;
    enum { MANIFEST = sizeof(dn_parcel_header) + 2 * sizeof(uint64_t), SIZE = MANIFEST + 11 };
    dn_rma_region region;
    assert_int_equal(dn_parcel_pack(&all->from[2], 1, &region), DANAUS_OK);
    unsigned char parcel[SIZE];
    assert_int_equal(pread(region.fd, parcel, SIZE, 0), SIZE);
    dn_rma_region_free(region);
    uint64_t key = 0;
    for (size_t size = 0; size <= SIZE; size++)
        assert_int_equal(read_manifest_of(all->donors[0], key++, parcel, size),
                         size < SIZE ? DANAUS_EPROTOCOL : DANAUS_OK);
    for (size_t at = 0; at < MANIFEST; at++) {
        parcel[at] ^= 0x81;
        assert_int_equal(read_manifest_of(all->donors[0], key++, parcel, SIZE), DANAUS_EPROTOCOL);
        parcel[at] ^= 0x81;
    }
}

static void flip(unsigned char *bytes, size_t bit) {
    bytes[bit / 8] ^= (unsigned char)(1U << bit % 8);
}

static void a_checksum_sees_any_one_or_two_flipped_bits(void **state) {
    (void)state;
    enum { SIZE = 137, BITS = 8 * SIZE };
    unsigned char zeros[SIZE] = {0};
    uint64_t intact = dn_checksum(0, zeros, SIZE);
    assert_true(dn_checksum(1, zeros, SIZE) != intact);
    assert_true(dn_checksum(0, zeros, SIZE - 1) != intact);
    for (size_t first = 0; first < BITS; first++) {
        flip(zeros, first);
        assert_true(dn_checksum(0, zeros, SIZE) != intact);
        for (size_t second = 0; second < first; second++) {
            flip(zeros, second);
            assert_true(dn_checksum(0, zeros, SIZE) != intact);
            flip(zeros, second);
        }
        flip(zeros, first);
    }
}

#define WITH_DONORS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DONORS(every_donor_sends_a_share),
        WITH_DONORS(many_small_parts_land_each_in_its_place),
        WITH_DONORS(the_others_send_the_chunks_of_a_donor_that_dies),
        WITH_DONORS(with_every_donor_dead_it_fails),
        WITH_DONORS(a_damaged_chunk_comes_again_from_another),
        WITH_DONORS(a_donor_whose_state_differs_is_outvoted),
        WITH_DONORS(it_waits_for_a_late_donor_but_not_for_one_that_is_past),
        WITH_DONORS(a_rate_limits_all_donors_together),
        WITH_DONORS(a_slow_fetch_can_be_cancelled),
        WITH_DONORS(parts_of_other_sizes_are_refused),
        WITH_DONORS(every_damage_to_a_manifest_is_found),
    };
    const struct CMUnitTest alone[] = {
        cmocka_unit_test(a_checksum_sees_any_one_or_two_flipped_bits)};
    return cmocka_run_group_tests(alone, NULL, NULL) +
           run_on_each_transport(tests, DN_COUNT(tests));
}
