//! Two uses of Lua's C interface that mlua has no form for.

use std::ffi::{CString, c_char, c_int, c_void};

use mlua::{Error, Function, LightUserData, Lua, Result, Table, Value, ffi};

/// Lua compiles this much source in well under a millisecond.
const PIECE: usize = 4 << 10;

/// A function of one string. mlua would make the string in a protected call of its own, which
/// costs as much as a short function does.
pub struct TextFunction {
    relay: Function,
    function: Function,
}

impl TextFunction {
    pub fn new(lua: &Lua, function: Function) -> Result<Self> {
        // SAFETY: only `call` can reach it, and passes what it expects.
        Ok(Self { relay: unsafe { lua.create_c_function(relay) }?, function })
    }

    #[inline]
    pub fn call(&self, mut text: &[u8]) -> Result<Value> {
        self.relay.call((LightUserData((&raw mut text).cast()), &self.function))
    }
}

unsafe extern "C-unwind" fn relay(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: the arguments are a pointer to a slice that outlives this call, and a function. A C
    // function has room to push, and an error leaves nothing here to drop.
    unsafe {
        let text = *ffi::lua_touserdata(state, 1).cast::<&[u8]>();
        ffi::lua_pushlstring(state, text.as_ptr().cast(), text.len());
        ffi::lua_call(state, 1, 1);
    }
    1
}

/// Compiles source text, and [breathes](super::breathe) between pieces of it.
pub fn compile(lua: &Lua, name: &str, mut source: &[u8], environment: &Table) -> Result<Function> {
    let (name, mut status) = (CString::new(name).map_err(Error::runtime)?, ffi::LUA_OK);
    // SAFETY: `source` outlives the load. The stack holds the environment, and then the result.
    let result = unsafe {
        lua.exec_raw::<Value>(environment, |state| {
            let source = (&raw mut source).cast();
            status = ffi::lua_load(state, read, source, name.as_ptr(), c"t".as_ptr());
            ffi::lua_insert(state, -2);
            if status != ffi::LUA_OK || ffi::lua_setupvalue(state, -2, 1).is_null() {
                ffi::lua_pop(state, 1);
            }
        })
    };
    let message = match result? {
        Value::Function(function) => return Ok(function),
        Value::String(message) => message.to_string_lossy(),
        other => other.to_string()?,
    };
    Err(match status {
        ffi::LUA_ERRMEM => Error::MemoryError(message),
        ffi::LUA_ERRSYNTAX => Error::SyntaxError { message, incomplete_input: false },
        _ => Error::RuntimeError(message),
    })
}

unsafe extern "C-unwind" fn read(
    _: *mut ffi::lua_State,
    source: *mut c_void,
    len: *mut usize,
) -> *const c_char {
    super::breathe();
    // SAFETY: Lua passes on the pointer that `compile` gave it, and a place for the length.
    let (rest, len) = unsafe { (&mut *source.cast::<&[u8]>(), &mut *len) };
    let piece;
    (piece, *rest) = rest.split_at(rest.len().min(PIECE));
    *len = piece.len();
    piece.as_ptr().cast()
}
