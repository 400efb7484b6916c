//! An append, and three hints to the processor and the allocator, which do nothing on a platform that
//! lacks them.

/// Appends if there is room, and returns whether there was. Unlike `extend_from_slice` it is sure
/// to be inlined, so that a few constant bytes cost one store and not two calls.
#[inline(always)]
pub fn append(vec: &mut Vec<u8>, data: &[u8]) -> bool {
    let Some(room) = vec.spare_capacity_mut().get_mut(..data.len()) else { return false };
    room.write_copy_of_slice(data);
    // SAFETY: that many bytes after the old length lie within the capacity, and have just been written.
    unsafe { vec.set_len(vec.len() + data.len()) };
    true
}

/// Asks the processor to load the value's first cache line, without waiting for it.
#[inline]
pub fn prefetch<T>(_value: &T) {
    // SAFETY: a prefetch cannot fault, and SSE is part of every x86-64 processor.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(_value).cast());
    }
}

/// Returns freed memory to the system, which glibc does by itself only from the top of its heap.
pub fn give_back() {
    // SAFETY: the call takes no pointer and locks each arena that it works on.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has larger blocks go back to the system as they are freed. Left alone, glibc learns to keep
/// blocks of up to 32 MiB, per thread and over any budget.
pub fn keep_freed_blocks_up_to(_bytes: usize) {
    // SAFETY: `mallopt` takes no pointer, and takes the allocator's lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, _bytes as i32 + 4096);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * _bytes as i32);
    }
}
